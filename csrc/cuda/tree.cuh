// A request's tree in shared memory. Thread n looks after node n.
#pragma once

#include "load.cuh"

namespace lantern {

enum Outcome { kRejected, kAccepted, kPooled };  // kPooled: accepted, but only by pooled mass

constexpr int kUnsound = -1;  // in place of a fresh column

struct alignas(16) TreeStorage {
  int parent[kMaxNodes];  // -1 at the root, at padding, and where the entry is not a lower index
  int column[kMaxNodes];
  float uniform[kMaxNodes];
  int child_count[kMaxNodes];
  int outcome[kMaxNodes];  // of the node's own test
  int fresh[kMaxNodes];    // the column that would follow it
  float spent[kMaxNodes];  // of BoundedTV's budget, over all its children
  bool live[kMaxNodes];    // neither padding nor below it

  // The children of the node that is being judged, in order. A repeated sibling's draft is -1.
  unsigned child_bits[kMaxNodes / 32];
  int child[kMaxNodes], draft[kMaxNodes];
  const char* neighbors[kMaxNodes];  // each draft's row of the table, or null
  bool masked[kMaxNodes];            // may not pool
  float mass[kMaxNodes];  // of each draft, under q if they were sampled and otherwise under p
  unsigned repeats;       // the table named a token twice, so a pool's mass overstates its removal
};

// Returns the first fault that does not need the logits, or kOk.
DEVICE int read_tree(Block& block, TreeStorage& s, const VerifyParams& p, int request,
                     bool valid_settings) {
  const int n = thread();
  const bool mine = n < p.logits.rows;
  int status = valid_settings ? kBadLogits : kBadParameter;  // the lowest wins
  bool inside = true;
  if (mine) {
    const int64_t token = load_index(address(p.tokens, request, n), p.tokens.dtype);
    const int64_t parent =
        p.parents.data ? load_index(address(p.parents, request, n), p.parents.dtype) : n - 1;
    const float uniform = p.uniforms.data ? load<float>(address(p.uniforms, request, n)) : 0.0f;
    const bool padding = n > 0 && token == -1, linked = parent >= 0 && parent < n;
    if (!(uniform >= 0 && uniform < 1)) status = kBadParameter;
    if (n == 0 ? parent != -1 : !padding && !linked) status = min(status, int(kBadTree));
    inside = token >= p.logits.first && token < p.logits.first + p.logits.width;
    s.parent[n] = linked && !padding ? static_cast<int>(parent) : -1;
    s.column[n] = inside ? static_cast<int>(token) - p.logits.first : -1;
    s.uniform[n] = uniform;
    s.child_count[n] = 0;
    s.outcome[n] = n == 0 ? kAccepted : kRejected;
  }
  __syncthreads();
  if (mine) {
    int top = n, depth = 0;
    for (; top > 0; top = s.parent[top]) ++depth;
    s.live[n] = top == 0;
    if (top == 0 && n > 0) {
      const bool crowded = atomicAdd(&s.child_count[s.parent[n]], 1) >= p.max_children;
      if (crowded || depth > p.max_depth) status = min(status, int(kBadTree));
      if (!inside) status = min(status, int(kBadToken));
    }
  }
  status = block.min(status);
  return status == kBadLogits ? kOk : status;
}

// Fills `child` and `draft` for a live node. They may be read after the next barrier. Returns
// where this thread's node stands in them, or -1.
DEVICE int list_children(TreeStorage& s, int nodes, int node) {
  const int n = thread();
  const bool is_child = n < nodes && s.parent[n] == node;
  const unsigned bits = __ballot_sync(kAllLanes, is_child);
  if (lane() == 0 && n < kMaxNodes) s.child_bits[warp()] = bits;
  __syncthreads();
  if (!is_child) return -1;
  int rank = 0, draft = s.column[n];
  for (int w = 0; w <= warp(); ++w) {
    unsigned elders = w < warp() ? s.child_bits[w] : bits & ((1u << lane()) - 1);
    for (; elders; elders &= elders - 1, ++rank) {
      if (s.column[32 * w + __ffs(elders) - 1] == draft) draft = -1;
    }
  }
  s.child[rank] = n, s.draft[rank] = draft;
  return rank;
}

// Writes a request's result. With kOk, `outcome` and `fresh` must be known wherever they matter:
// at the nodes whose whole path was accepted, and `outcome` at their children.
DEVICE void write_verdict(Block& block, const TreeStorage& s, const VerifyParams& p, int request,
                          int status) {
  const int n = thread(), nodes = p.logits.rows;
  const int64_t batch = p.logits.batch;
  int end = -1, length = 0;
  if (status == kOk) {
    int top = n < nodes ? n : -1, depth = 0;
    for (; top > 0 && s.outcome[top] != kRejected; top = s.parent[top]) ++depth;
    const int merit = depth * kMaxNodes + (kMaxNodes - 1 - n);
    const int best = block.max(top != 0 ? 0 : s.fresh[n] == kUnsound ? INT_MAX : merit);
    if (best == INT_MAX) {
      status = kBadLogits;
    } else {
      end = kMaxNodes - 1 - best % kMaxNodes, length = best / kMaxNodes + 1;
    }
  }
  int64_t* tokens = p.out + int64_t(request) * nodes;
  int64_t* path = tokens + batch * nodes;
  float* spent = p.spent ? p.spent + int64_t(request) * nodes : nullptr;
  if (n >= length && n < nodes) {
    tokens[n] = path[n] = -1;
    if (spent) spent[n] = 0;
  }
  if (n > 0) return;
  int relaxed = 0;
  for (int i = length - 1, node = end, below = -1; i >= 0; --i) {
    tokens[i] = p.logits.first + (below < 0 ? s.fresh[node] : s.column[below]);
    path[i] = node;
    if (spent) spent[i] = s.spent[node];
    relaxed += s.outcome[node] == kPooled;
    below = node, node = s.parent[node];
  }
  int64_t* counts = p.out + 2 * batch * nodes + request;
  counts[0] = length, counts[batch] = relaxed, counts[2 * batch] = status;
}

}  // namespace lantern
