// Depths and ancestor masks.
#include "runtime/operation.h"

namespace lantern {
namespace {

struct BuildTree : Named {
  Tensor parents = get("parents"), depth = get("depth");  // [B,N]
  Tensor ancestors = get("ancestors");                    // [B,N,words], contiguous
};

void build_tree(const BuildTree& a) {
  const int nodes = a.parents.size(1), words = a.ancestors.size(2);
  parallel_for(a.parents.size(0), 16 * nodes, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      for (int node = 0; node < nodes; ++node) {
        const int64_t parent = a.parents.integer(b, node);
        const bool linked = parent >= 0 && parent < node;
        uint32_t* bits = a.ancestors.pointer<uint32_t>(b, node);
        for (int word = 0; word < words; ++word)
          bits[word] = linked ? *a.ancestors.pointer<uint32_t>(b, parent, word) : 0;
        bits[node / 32] |= 1u << node % 32;
        a.depth.set_integer(linked ? a.depth.integer(b, parent) + 1 : 0, b, node);
      }
    }
  });
}

LANTERN_OPERATION(build_tree);

}  // namespace
}  // namespace lantern
