// What the bindings hand to proximity.cu.
#pragma once

#include "../common/params.h"

namespace lantern {

// One slab of the table: `rows` rows, from row `first` on.
struct ProximityParams {
  View codes;          // [1,C,D]
  const float* norms;  // [C] for cosine distances, infinite for a zero code; null for l2
  int count, dims, k, first, rows;
  int pitch;         // C rounded up to a multiple of 128
  float* distances;  // scratch [rows rounded up to a multiple of 64,pitch]
  int* table;        // [C,k]
};

// Returns null or CUDA's description of the error. It neither allocates nor synchronises.
const char* proximity_table(const ProximityParams& params, Place place);

}  // namespace lantern
