// Threefry-2x32 with 20 rounds, as lantern_kernels/reference/uniforms.py defines it.
#pragma once

#include "runtime/vector.h"

namespace lantern {

// Encrypts (x0, x1) in place. W is uint32_t or Words.
template <class W>
inline void threefry(uint32_t k0, uint32_t k1, W& x0, W& x1) {
  constexpr int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[] = {k0, k1, k0 ^ k1 ^ 0x1BD11BDA};
  x0 += k0, x1 += k1;
#pragma GCC unroll 5
  for (int group = 1; group <= 5; ++group) {
#pragma GCC unroll 4
    for (int turn = 0; turn < 4; ++turn) {
      const int by = rotations[(4 * (group - 1) + turn) % 8];
      x0 += x1;
      x1 = (x1 << by | x1 >> (32 - by)) ^ x0;
    }
    x0 += keys[group % 3], x1 += keys[(group + 1) % 3] + group;
  }
}

// The row of `uniforms` for one seed and counter, at any columns.
class UniformRow {
 public:
  UniformRow(int64_t seed, int64_t counter) : k0_(counter), k1_(counter >> 32) {
    threefry(seed, seed >> 32, k0_, k1_);
  }

  Floats at(Ints columns) const {
    Words bits = Words(columns), other = {};
    threefry(k0_, k1_, bits, other);
    return to_floats(Ints(bits >> 8)) * 0x1p-24f;
  }

 private:
  uint32_t k0_, k1_;
};

}  // namespace lantern
