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
  // Then what ErasableRow needs.
};

// Starts to fetch the children's neighbors, and fills `masked`.
template <class Row>
DEVICE void prepare_pools(TreeStorage& s, const Rule& rule, int children, const Row& row,
                          float peak) {
  if (warp() < children && s.neighbors[warp()] && rule.table.stride[1] == 1) {
    prefetch(s.neighbors[warp()], rule.k * bytes_of(rule.table.dtype), lane(), 32);
  }
  if (32 * warp() < children) {
    const int x = s.draft[min(thread(), children - 1)];
    s.masked[thread()] = row.masked(max(x, 0), peak);
  }
  __syncthreads();  // before any token is removed
}

// Tests every child at temperature 0. Returns the argmax.
template <class Row>
DEVICE int judge_greedy(Block& block, TreeStorage& s, const Rule& rule, float value, int children,
                        const Row& row, Weight weight) {
  int lowest = INT_MAX;
  float mine = 0;
  row.each([&](int column, float z) {
    if (z == weight.peak) lowest = min(lowest, column);
    if (rule.k > 0) mine += weight(z);
  });
  const int best = block.min(lowest);
  const float total = rule.k > 0 ? block.sum(mine) : 1;
  for (int i = 0; i < children; ++i) {
    const int x = s.draft[i];
    int outcome = x == best ? kAccepted : kRejected;
    const Neighbors neighbors(rule, x == best ? nullptr : s.neighbors[i]);
    if (neighbors && !s.masked[i]) {
      const float own = weight(row[x]), budget = budget_of(rule, value, own, total);
      const auto mass_of = [&](int column) { return weight(row[column]); };
      const float pooled = pool(block, rule, neighbors, x, row.width, budget, mass_of).mass(block);
      if (pooled > 0 && own + pooled >= 1) outcome = kPooled;
    }
    if (thread() == 0) s.outcome[s.child[i]] = outcome;
  }
  return best;
}

// Chosen drafts that cannot pool only ever lose their own mass, so each knows the residual that it
// would meet, and all are tested at once. Returns the fresh column if none is accepted.
template <class Row>
DEVICE int judge_exact(Block& block, TreeStorage& s, int children, const Row& row, Weight weight) {
  Residual<Row, false> r(row, weight, Line());
  const int i = thread(), x = i < children ? s.draft[i] : -1;
  if (i < children) s.mass[i] = x < 0 ? 0.0f : weight(row.present(x));
  if (x >= 0) row.remove(x);
  __syncthreads();
  r.recount(block);
  int first = children;
  if (x >= 0) {
    float total = r.total;
    for (int j = children - 1; j >= i; --j) total += s.mass[j];
    if (s.uniform[s.child[i]] < s.mass[i] / total) first = i;
  }
  if (children > 0) first = block.min(first);
  if (first == children) return r.draw(block, s.uniform[0]);
  if (i == first) s.outcome[s.child[i]] = kAccepted;
  return 0;
}

// Fills `mass` with q at each draft, and returns q's mass at all other tokens, or NaN. With
// the two kept apart, what remains of q is always a sum: a difference would cancel.
template <class Row, class Residual>
DEVICE float split_proposal(Block& block, TreeStorage& s, int children, const Row& row,
                            const Residual& r) {
  const int x = thread() < children ? s.draft[thread()] : -1;
  if (thread() < children) s.mass[thread()] = x < 0 ? 0.0f : r.proposal(x);
  if (x >= 0) row.remove(x);
  __syncthreads();
  const float others = r.sum_proposal(block);
  if (x >= 0) row.restore(x);
  __syncthreads();
  return others;
}

// Tests the children in turn until one is accepted. Returns the fresh column if none is. BoundedTV
// goes on as if all were rejected, so that `spent` does not depend on the uniforms.
template <bool kFromQ, class Row>
DEVICE int judge_in_turn(Block& block, TreeStorage& s, const Rule& rule, float value, int children,
                         const Row& row, Weight weight, Line q, float& spent) {
  Residual<Row, kFromQ> r(row, weight, q);
  Neighbors next(rule, s.neighbors[0]);
  const float others = kFromQ ? split_proposal(block, s, children, row, r) : 0;
  if (!(others < INFINITY)) return kUnsound;
  r.recount(block);
  const bool bounded = rule.kind == kBoundedTV;
  bool accepted = false;
  float reach = 1;
  for (int i = 0; i < children; ++i) {
    const int x = s.draft[i];
    const Neighbors neighbors = next;
    next = Neighbors(rule, i + 1 < children ? s.neighbors[i + 1] : nullptr);
    if (x < 0 || (kFromQ && s.mass[i] == 0)) continue;
    float remaining = others, d = 1;
    if (kFromQ) {
      for (int j = children - 1; j >= i; --j) remaining += s.mass[j];
      d = s.mass[i] / remaining;
    }

    const float own = r[x], total = r.total;
    const bool pools = neighbors && !s.masked[i];
    Share share;
    if (pools) {
      const float allowed = bounded ? d * fmaxf(value - spent, 0) / fmaxf(reach, 1e-30f) : value;
      share = pool(block, rule, neighbors, x, row.width, budget_of(rule, allowed, own, total),
                   [&](int column) { return r[column]; });
      if (bounded && kFromQ) share.slots = 0;
    } else {
      __syncthreads();  // every thread has read `own`
    }

    // Remove what a rejection would, before the verdict, so that one barrier serves both.
    const auto each_removed = [&](auto visit) {
      if (thread() == 0 && own > 0) visit(x);
      for (unsigned slots = share.slots; slots; slots &= slots - 1) {
        visit(neighbors.column(rule, __ffs(slots) - 1));
      }
    };
    each_removed([&](int column) {
      if (row.remove(column)) atomicOr(&s.repeats, 1u);
    });
    float pooled = 0;
    if (pools) {
      pooled = share.mass(block);
    } else {
      __syncthreads();
    }

    const auto chance = [&](float mass) { return mass > 0 ? fminf(mass / (total * d), 1) : 0.0f; };
    const float accept = chance(own + pooled), uniform = s.uniform[s.child[i]];
    if (bounded) spent += reach * (accept - chance(own)), reach *= 1 - accept;
    if (uniform < accept && !accepted) {
      if (thread() == 0) s.outcome[s.child[i]] = uniform < chance(own) ? kAccepted : kPooled;
      accepted = true;
    }
    if (accepted && !(bounded && reach > 0 && i + 1 < children)) return 0;

    const float level = r.level;
    if (kFromQ) r.level += total / remaining;
    if (!kFromQ && !s.repeats && r.subtract(own + pooled)) continue;
    for (bool undone = false;; undone = true) {
      r.recount(block);
      if (r.total > 0 || undone) break;
      each_removed([&](int column) { row.restore(column); });  // rounding left nothing
      r.level = level;
      __syncthreads();
    }
  }
  if (accepted) return 0;
  if (!r.counted()) r.recount(block);
  return r.draw(block, s.uniform[0]);
}

// Sets `outcome` for the node's children, `fresh` and `spent` for the node, and ends with a
// barrier.
template <bool kHeld>
DEVICE void judge(Block& block, VerifyStorage& storage, const VerifyParams& p, int request,
                  int node, const Filters& filters, float value) {
  TreeStorage& s = storage.tree;
  const int width = p.logits.width, children = s.child_count[node];
  if (thread() == 0) s.repeats = 0;
  const Rule& rule = p.rule;
  if (const int i = list_children(s, p.logits.rows, node); i >= 0) {
    s.neighbors[i] = Neighbors::row_of(rule, s.draft[i]);
  }

  Line q;
  if (p.draft_probs.data && children > 0 && !filters.greedy()) {
    q = Line(p.draft_probs, request, node, p.logits.first, width);
    q.prefetch();
  }
  const ErasableRow<kHeld> row(p.logits, request, node, filters.cfg_scale,
                               reinterpret_cast<unsigned*>(&storage + 1));
  Range range;
  int fresh = kUnsound;
  float spent = 0;
  if (row.read(block, range)) {
    if (rule.k > 0) prepare_pools(s, rule, children, row, range.high);
    const Weight weight = softmax<Row<kHeld>>(block, storage.select, row, range, filters);
    if (filters.greedy()) {
      fresh = judge_greedy(block, s, rule, value, children, row, weight);
    } else if (q) {
      fresh = judge_in_turn<true>(block, s, rule, value, children, row, weight, q, spent);
    } else if (rule.k > 0 && children > 0) {
      fresh = judge_in_turn<false>(block, s, rule, value, children, row, weight, q, spent);
    } else {
      fresh = judge_exact(block, s, children, row, weight);
    }
  }
  if (thread() == 0) s.fresh[node] = fresh, s.spent[node] = spent;
  __syncthreads();
}

}  // namespace lantern
