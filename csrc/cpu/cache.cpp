// Keeping only the accepted path in a KV cache.
#include "slots.h"

namespace lantern {
namespace {

struct CompactCache : Named {
  Tensor cache = get("cache");    // [...,B,H,S,D], or [...,pages,H,size,D]
  Tensor nodes = get("nodes");    // [B,N]
  Tensor prefix = get("prefix");  // [B]
  Tensor pages = get("pages");    // [B,pages a request] or None
};

// One request's moves, as offsets in bytes.
struct Moves {
  int count = 0;
  int64_t from[kMaxNodes], to[kMaxNodes];

  void plan(const CompactCache& a, int64_t request) {
    const Slots slots(a.cache, a.pages, request);
    const int64_t root = a.prefix.integer(request), room = root < 0 ? 0 : slots.count() - root;
    count = 0;
    for (int64_t i = 0; i < std::min(a.nodes.size(1), room); ++i) {
      const int64_t node = a.nodes.integer(request, i);
      if (node < 0 || node >= room || node == i) continue;
      if (!slots.mapped(root + node, root + node + 1) || !slots.mapped(root + i, root + i + 1))
        continue;
      from[count] = slots.offset(root + node), to[count++] = slots.offset(root + i);
    }
  }
};

// The start of the `index`-th [B,H,S,D] among the leading dimensions.
char* layer_of(const Tensor& cache, int64_t index) {
  int64_t offset = 0;
  for (int dim = cache.ndim - 5; dim >= 0; index /= cache.size(dim--))
    offset += index % cache.size(dim) * cache.stride(dim);
  return cache.data + offset * cache.item_size();
}

void copy(char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count, int size) {
  if (to_step == size && from_step == size) return void(std::memcpy(to, from, count * size));
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, size);
}

void compact_cache(const CompactCache& a) {
  int64_t layers = 1;
  for (int dim = 0; dim < a.cache.ndim - 4; ++dim) layers *= a.cache.size(dim);
  const int size = a.cache.item_size();
  const int64_t heads = a.cache.size(-3), width = a.cache.size(-1),
                step = a.cache.stride(-1) * size;
  if (heads == 0 || width == 0) return;
  parallel_for(a.nodes.size(0) * layers, 2 * heads * width, [&](int64_t begin, int64_t end) {
    Moves moves;
    Buffer<char> held(a.nodes.size(1) * width * size);  // every read comes before any write
    for (int64_t at = begin; at < end; ++at) {
      if (at == begin || at % layers == 0) moves.plan(a, at / layers);
      for (int64_t h = 0; moves.count && h < heads; ++h) {
        char* head = layer_of(a.cache, at % layers) + h * a.cache.stride(-3) * size;
        for (int i = 0; i < moves.count; ++i)
          copy(held + i * width * size, size, head + moves.from[i], step, width, size);
        for (int i = 0; i < moves.count; ++i)
          copy(head + moves.to[i], step, held + i * width * size, size, width, size);
      }
    }
  });
}

LANTERN_OPERATION(compact_cache);

}  // namespace
}  // namespace lantern
