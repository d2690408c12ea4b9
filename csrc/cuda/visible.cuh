// Which keys a request's nodes attend to, and where those lie in the cache.
#pragma once

#include "load.cuh"
#include "online_softmax.cuh"

namespace lantern {

DEVICE int64_t slot_of(const Slot& slot, int request) {
  return slot.each.data ? load_index(address(slot.each, request), slot.each.dtype) : slot.number;
}

// A request's slots in use. Key 0 is in slot `first`, and node n is key `before` + n.
struct Span {
  bool fits;  // whether the tree lies inside the cache; if not, there are no keys
  int first;
  int before;  // negative if `start` lies inside the tree
  int keys;

  DEVICE Span(const AttentionParams& p, int request) {
    const int64_t prefix = slot_of(p.prefix, request);
    const int64_t start = slot_of(p.start, request);
    fits = prefix >= 0 && prefix <= p.slots - p.nodes;
    const int root = fits ? prefix : 0;
    first = start < 0 ? 0 : start > root + p.nodes ? root + p.nodes : start;
    before = fits ? root - first : 0;
    keys = fits ? before + p.nodes : 0;
  }
};

// Where a slot lies. A dense cache has a page for each request.
//
// Building one starts its loads and does not use them, so they can overlap other work. That is why
// the page's number stays in two words: widening an int32 would wait for it.
struct Location {
  unsigned page;
  unsigned page_high = 0;
  unsigned entry;

  DEVICE Location(const Pages& pages, int request, unsigned slot) : page(request), entry(slot) {
    if (!pages.table.data) return;
    const unsigned column = slot / pages.size;
    const char* at = address(pages.table, request, column);
    entry = slot - column * pages.size;
    page = load<unsigned>(at);
    if (pages.table.dtype == kInt64) page_high = load<unsigned>(at + 4);
  }

  DEVICE bool exists(const Pages& pages) const {
    return page_high == 0 && page < static_cast<unsigned>(pages.count);
  }
};

// The rows of one head of k or v.
struct CacheHead {
  const uint16_t* data;
  int64_t page_stride;
  int64_t entry_stride;

  DEVICE CacheHead(const Heads& heads, int head)
      : data(heads.data + head * heads.stride[1]),
        page_stride(heads.stride[0]),
        entry_stride(heads.stride[2]) {}

  DEVICE const uint16_t* row(unsigned page, unsigned entry) const {
    return data + page * page_stride + entry * entry_stride;
  }
};

// One node's ancestor bits for the 64 keys of a tile.
class TileMask {
 public:
  // Starts the loads. The tile's first key is node `lowest`; nodes below 0 are the prefix.
  DEVICE void fetch(const AttentionParams& p, int request, int node, int lowest) {
    const auto* words = reinterpret_cast<const unsigned*>(p.ancestors.data) +
                        request * p.ancestors.stride[0] + node * p.ancestors.stride[1];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int index = (lowest >> 5) + i;
      words_[i] = index < 0 ? ~0u : 0;
      if (index >= 0 && 32 * index < p.nodes) words_[i] = __ldg(words + index);
    }
  }

  // Gives the keys that the node does not see a score of -inf, whatever they held.
  DEVICE void apply(Scores& scores, int half, int lowest) const {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const unsigned window = __funnelshift_r(words_[word], words_[word + 1], lowest);
      const unsigned mine = window >> threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const unsigned bit = 1u << (i / 2 * 8 + i % 2);
        if (!(mine & bit)) scores[4 * word + i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

 private:
  unsigned words_[3] = {};
};

}  // namespace lantern
