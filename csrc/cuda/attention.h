// What the bindings hand to attention.cu.
#pragma once

#include "../common/params.h"

namespace lantern {

// 16-bit floats [B or pages,heads,rows,D].
struct Heads {
  const uint16_t* data;
  int64_t stride[4];  // in elements
  int run;            // every row divides into contiguous, aligned runs of 8, 4 or 1 elements
};

// A slot for each request: from a tensor [B] if there is one, and `number` otherwise.
struct Slot {
  View each;
  int number;
};

struct Pages {
  View table;       // [B,P], or absent for a dense cache
  int count, size;  // pages in the cache, and slots in a page
};

struct AttentionParams {
  Heads q, k, v;
  View ancestors;  // int32 [B,N,ceil(N / 32)]
  Pages pages;
  Slot prefix, start;
  int dtype, batch, kv_heads, group, queries, nodes, slots, width, splits;
  float scale;
  uint16_t* out;  // [B,M,H,D rounded up to even]
  // Both are null for one split, and of any contents otherwise. A tile of 64 queries has a
  // ticket, and 64 * (C + 8) floats for each split, where C is D rounded up to 64 or 128.
  unsigned long long* tickets;
  float* partials;
};

// Returns null or CUDA's description of the error. It neither allocates nor synchronises.
const char* tree_attention(const AttentionParams& params, Place place);

}  // namespace lantern
