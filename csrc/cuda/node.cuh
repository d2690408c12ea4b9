// Judging one node's children. Nothing here depends on the path that led to the node.
#pragma once

#include "pool.cuh"
#include "residual.cuh"
#include "tree.cuh"

namespace lantern {

struct VerifyStorage {
  BlockStorage block;
  SelectStorage select;
  TreeStorage tree;
  int last;
  // Then mask_words(width) words for Residual, and the row or its window.
};

// Tests every child at temperature 0. Returns the argmax.
template <class Row>
DEVICE int judge_greedy(Block& block, TreeStorage& s, const Rule& rule, float value, int children,
                        const Row& row, Weight weight) {
  float lowest = INFINITY, mine = 0;
  row.each([&](int column, float z) {
    if (z == weight.peak) lowest = fminf(lowest, column);
    if (rule.k > 0) mine += weight(z);
  });
  const int best = static_cast<int>(-block.max(-lowest, 0).x);
  const float total = rule.k > 0 ? block.sum(mine) : 1;
  for (int i = 0; i < children; ++i) {
    const int x = s.draft[i];
    int outcome = x == best ? kAccepted : kRejected;
    const Neighbors neighbors(rule, x == best ? -1 : x);
    if (neighbors && row[x] > -INFINITY) {
      const float own = weight(row[x]), budget = budget_of(rule, value, own, total);
      const auto mass_of = [&](int column) { return weight(row[column]); };
      const float pooled = block.sum(pool(block, rule, neighbors, row.width, budget, mass_of).mass);
      if (pooled > 0 && own + pooled >= 1) outcome = kPooled;
    }
    if (thread() == 0) s.outcome[s.child[i]] = outcome;
  }
  return best;
}

// Chosen drafts that cannot pool only ever lose their own mass, so each knows the residual that it
// would meet, and all are tested at once. Returns the fresh column if none is accepted.
template <class Residual>
DEVICE int judge_exact(Block& block, TreeStorage& s, int children, Residual& r) {
  const int i = thread(), x = i < children ? s.draft[i] : -1;
  if (i < children) s.mass[i] = x < 0 ? 0.0f : r.original(x);
  if (x >= 0) r.remove(x);
  __syncthreads();
  r.recount(block);
  float first = INFINITY;
  if (x >= 0) {
    float total = r.total;
    for (int j = children - 1; j >= i; --j) total += s.mass[j];
    if (s.uniform[s.child[i]] < s.mass[i] / total) first = i;
  }
  if (children > 0) first = -block.max(-first, 0).x;
  if (first == INFINITY) return r.draw(block, s.uniform[0]);
  if (i == first) s.outcome[s.child[i]] = kAccepted;
  return 0;
}

// Fills `mass` with q at each draft, and returns q's mass at all other tokens, or NaN. With
// the two kept apart, what remains of q is always a sum: a difference would cancel.
template <class Residual>
DEVICE float split_proposal(Block& block, TreeStorage& s, int children, Residual& r) {
  const int x = thread() < children ? s.draft[thread()] : -1;
  if (thread() < children) s.mass[thread()] = x < 0 ? 0.0f : r.proposal(x);
  if (x >= 0) r.remove(x);
  __syncthreads();
  const float others = r.sum_proposal(block);
  if (x >= 0) r.restore(x);
  __syncthreads();
  return others;
}

// Tests the children in turn until one is accepted. Returns the fresh column if none is.
template <class Row>
DEVICE int judge_in_turn(Block& block, TreeStorage& s, const Rule& rule, float value, int children,
                         const Row& row, Residual<Row>& r, bool from_q) {
  Neighbors next(rule, s.draft[0]);
  const float others = from_q ? split_proposal(block, s, children, r) : 0;
  if (!(others < INFINITY)) return kUnsound;
  r.recount(block);
  float reach = 1, spent = 0;
  for (int i = 0; i < children; ++i) {
    const int x = s.draft[i];
    const Neighbors neighbors = next;
    next = Neighbors(rule, i + 1 < children ? s.draft[i + 1] : -1);
    if (x < 0 || (from_q && s.mass[i] == 0)) continue;
    float remaining = others, d = 1;
    if (from_q) {
      for (int j = children - 1; j >= i; --j) remaining += s.mass[j];
      d = s.mass[i] / remaining;
    }

    const float own = r[x], total = r.total;
    const bool pools = neighbors && row[x] > -INFINITY, bounded = rule.kind == kBoundedTV;
    Share share;
    if (pools) {
      const float allowed = bounded ? d * fmaxf(value - spent, 0) / fmaxf(reach, 1e-30f) : value;
      share = pool(block, rule, neighbors, row.width, budget_of(rule, allowed, own, total),
                   [&](int column) { return r[column]; });
      if (bounded && from_q) share.slots = 0;
    } else {
      __syncthreads();  // every thread has read `own`
    }

    // Remove what a rejection would, before the verdict, so that one barrier serves both.
    const auto each_removed = [&](auto visit) {
      if (thread() == 0 && own > 0) visit(x);
      for (unsigned slots = share.slots; slots; slots &= slots - 1) {
        visit(neighbors.column(rule, __ffs(slots) - 1, row.width));
      }
    };
    each_removed([&](int column) {
      if (r.remove(column)) atomicOr(&s.repeats, 1u);
    });
    float pooled = 0;
    if (pools) {
      pooled = block.sum(share.mass);
    } else {
      __syncthreads();
    }

    const auto chance = [&](float mass) { return mass > 0 ? fminf(mass / (total * d), 1) : 0.0f; };
    const float accept = chance(own + pooled), uniform = s.uniform[s.child[i]];
    if (uniform < accept) {
      if (thread() == 0) s.outcome[s.child[i]] = uniform < chance(own) ? kAccepted : kPooled;
      return 0;
    }
    if (bounded) spent += reach * (accept - chance(own)), reach *= 1 - accept;

    const float level = r.level;
    if (from_q) r.level += total / remaining;
    if (!from_q && !s.repeats && r.subtract(own + pooled)) continue;
    for (bool undone = false;; undone = true) {
      r.recount(block);
      if (r.total > 0 || undone) break;
      each_removed([&](int column) { r.restore(column); });  // rounding left nothing
      r.level = level;
      __syncthreads();
    }
  }
  if (!r.counted()) r.recount(block);
  return r.draw(block, s.uniform[0]);
}

// Sets `outcome` for the node's children and `fresh` for the node, and ends with a barrier.
template <bool kHeld>
DEVICE void judge(Block& block, VerifyStorage& storage, const VerifyParams& p, int request,
                  int node, const Filters& filters, float value) {
  TreeStorage& s = storage.tree;
  const int width = p.logits.width, children = s.child_count[node];
  unsigned* removed = reinterpret_cast<unsigned*>(&storage + 1);
  for (int i = thread(); i < mask_words(width); i += kThreads) removed[i] = 0;
  if (thread() == 0) s.repeats = 0;
  list_children(s, p.logits.rows, node);

  Line q;
  if (p.draft_probs.data && children > 0 && !filters.greedy()) {
    q = Line(p.draft_probs, request, node, p.logits.first, width);
    q.prefetch();
  }
  float4* held = reinterpret_cast<float4*>(removed + mask_words(width));
  const Row<kHeld> row(p.logits, request, node, filters.cfg_scale, held);
  Range range;
  int fresh = kUnsound;
  if (row.read(block, range)) {
    const Rule& rule = p.rule;
    if (warp() < children && rule.table.stride[1] == 1) {
      const char* entries = Neighbors::row_of(rule, s.draft[warp()]);
      if (entries) prefetch(entries, rule.k * bytes_of(rule.table.dtype), lane(), 32);
    }
    const Weight weight = softmax(block, storage.select, row, range, filters);
    if (filters.greedy()) {
      fresh = judge_greedy(block, s, rule, value, children, row, weight);
    } else {
      Residual<Row<kHeld>> r(row, weight, q, removed);
      fresh = q || (rule.k > 0 && children > 0)
                  ? judge_in_turn(block, s, rule, value, children, row, r, bool(q))
                  : judge_exact(block, s, children, r);
    }
  }
  if (thread() == 0) s.fresh[node] = fresh;
  __syncthreads();
}

}  // namespace lantern
