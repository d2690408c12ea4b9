// One request's tree of drafts: checking it, and writing the path that was accepted.
#pragma once

#include "runtime/operation.h"

namespace lantern {

// Where a walk ended.
struct Walk {
  bool sound = false;  // every row on the way was
  int end = 0;         // the last accepted node
  int fresh = 0;       // the column that follows it
  int relaxed = 0;
};

class DraftTree {
 public:
  // `tokens` is [N], and `parents` is [N] or None for a chain.
  DraftTree(const Tensor& tokens, const Tensor& parents, int lo, int width, int max_depth,
            int max_children)
      : nodes(tokens.size(0)), lo_(lo) {
    bool broken = parents && parents.integer(0) != -1, stray = false;
    int children[kMaxNodes];
    parent[0] = -1, depth[0] = children[0] = column[0] = 0;
    for (int node = 1; node < nodes; ++node) {
      const int64_t token = tokens.integer(node),
                    above = parents ? parents.integer(node) : node - 1;
      parent[node] = depth[node] = -1, children[node] = 0;
      if (token == -1) continue;
      const bool linked = above >= 0 && above < node;
      broken |= !linked;
      if (!linked || depth[above] < 0) continue;
      parent[node] = above, depth[node] = depth[above] + 1;
      broken |= depth[node] > max_depth || ++children[above] > max_children;
      const bool inside = token >= lo && token < lo + width;
      stray |= !inside;
      column[node] = inside ? token - lo : 0;
    }
    status = broken ? kBadTree : stray ? kBadToken : kOk;
  }

  // Lists a node's children in order, without those that repeat a sibling. Returns how many.
  int children_of(int node, int* children) const {
    int count = 0;
    for (int child = node + 1; child < nodes; ++child) {
      const auto twin = [&](int elder) { return column[elder] == column[child]; };
      if (parent[child] == node && std::none_of(children, children + count, twin))
        children[count++] = child;
    }
    return count;
  }

  // Writes one request's part of a Verdict's packed tensor. `walk` counts only if `fault` is kOk.
  void write(int64_t* packed, int64_t batch, int64_t request, Status fault, Walk walk) const {
    if (fault == kOk && !walk.sound) fault = kBadLogits;
    int64_t *tokens = packed + request * nodes, *path = tokens + batch * nodes;
    int64_t* totals = packed + 2 * batch * nodes + request;
    std::fill_n(tokens, nodes, -1), std::fill_n(path, nodes, -1);
    totals[0] = totals[batch] = 0, totals[2 * batch] = fault;
    if (fault != kOk) return;
    totals[0] = depth[walk.end] + 1, totals[batch] = walk.relaxed;
    for (int node = walk.end, next = walk.fresh; node >= 0;
         next = column[node], node = parent[node])
      tokens[depth[node]] = lo_ + next, path[depth[node]] = node;
  }

  const int nodes;
  Status status;
  int parent[kMaxNodes], depth[kMaxNodes];  // both -1 for padding and its descendants
  int column[kMaxNodes];                    // the node's token less `lo`

 private:
  int lo_;
};

}  // namespace lantern
