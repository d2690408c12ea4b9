// Gumbel noise, by the steps of lantern_kernels/reference/noise.py. The _rn intrinsics are never
// fused, so it has the same bits.
#pragma once

#include "../common/constants.h"
#include "block.cuh"

namespace lantern {

// The noise of one seed and position, at any token.
class NoiseRow {
 public:
  DEVICE NoiseRow(uint64_t seed, uint64_t position)
      : key_(threefry(halves(seed), halves(position))) {}

  DEVICE float operator[](unsigned token) const {
    const uint2 bits = threefry(key_, {token, 1});
    const float v = fminf((bits.x >> 8) * 0x1p-24f + (bits.y >> 8 | 1) * 0x1p-48f, 1 - 0x1p-24f);
    Split x(1 - v);
    if (x.power == 0) x.fraction = -v;
    return minus_log(Split(minus_log(x)));
  }

  // At least the token's noise, and positive. It takes no logarithm.
  DEVICE float ceiling(unsigned token) const {
    const float high = threefry(key_, {token, 1}).x >> 8;
    return fmaf(__float_as_int(high), kCeilingSlope, kCeilingAtZero);
  }

 private:
  // x = (1 + fraction) * 2^power, with 1 + fraction in [sqrt(1/2), sqrt(2)).
  struct Split {
    DEVICE explicit Split(float x) {
      const int e = (__float_as_int(x) - 0x3f3504f3) >> 23;
      fraction = __int_as_float(__float_as_int(x) - e * (1 << 23)) - 1, power = e;
    }
    float fraction, power;
  };

  static DEVICE float minus_log(Split x) {
    const float s = __fdiv_rn(x.fraction, x.fraction + 2), square = __fmul_rn(s, s);
    const auto step = [=](float sum, float term) { return __fmul_rn(sum, square) + term; };
    const float series = step(step(step(step(2.0f / 9, 2.0f / 7), 2.0f / 5), 2.0f / 3), 2);
    return __fmul_rn(x.power, -0.69314718f) - __fmul_rn(s, series);
  }

  static DEVICE uint2 halves(uint64_t x) { return {unsigned(x), unsigned(x >> 32)}; }

  static DEVICE uint2 threefry(uint2 key, uint2 x) {
    const int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const unsigned keys[] = {key.x, key.y, key.x ^ key.y ^ 0x1BD11BDA};
    x.x += key.x, x.y += key.y;
#pragma unroll
    for (int turn = 1; turn <= 20; ++turn) {
      const int by = rotations[(turn - 1) % 8], group = turn / 4;
      x.x += x.y;
      x.y = (x.y << by | x.y >> (32 - by)) ^ x.x;
      if (turn % 4 == 0) x.x += keys[group % 3], x.y += keys[(group + 1) % 3] + group;
    }
    return x;
  }

  uint2 key_;
};

}  // namespace lantern
