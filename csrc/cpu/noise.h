// Gumbel noise, by the steps of lantern_kernels/reference/noise.py and with its bits.
#pragma once

#include "../common/constants.h"
#include "threefry.h"

namespace lantern {

constexpr int kCipherLanes = 4 * kLanes;

// The noise of one seed and position, at any tokens.
class NoiseRow {
 public:
  NoiseRow(uint64_t seed, uint64_t position) : k0_(position), k1_(position >> 32) {
    threefry(seed, seed >> 32, k0_, k1_);
  }

  // The uniform behind the noise. It is a step of its own because a loop over both steps would
  // wait on one long chain of results.
  Floats uniform(Ints tokens) const {
    Words high = Words(tokens), low = Words{} + 1;
    threefry(k0_, k1_, high, low);
    const Floats v =
        to_floats(Ints(high >> 8)) * 0x1p-24f + to_floats(Ints(low >> 8 | 1)) * 0x1p-48f;
    return min(v, splat(1 - 0x1p-24f));
  }

  // Replaces each column by the first word of the cipher of token `lo` + column. `count` is
  // rounded up to kCipherLanes.
  void encrypt(int32_t* columns, uint32_t lo, int count) const {
    // Each round waits for the last, so several vectors take no longer than one.
    typedef uint32_t Wide __attribute__((vector_size(4 * kCipherLanes)));
    const uint32_t k0 = k0_, k1 = k1_;
    for (int i = 0; i < count; i += kCipherLanes) {
      Wide high, low = Wide{} + 1;
      std::memcpy(&high, columns + i, sizeof high);
      high += lo;
      threefry(k0, k1, high, low);
      std::memcpy(columns + i, &high, sizeof high);
    }
  }

  // At least the noise, from that word and without a logarithm.
  static Floats ceiling(Ints high) {
    const Ints bits = Ints(to_floats(Ints(Words(high) >> 8)));
    return fma(to_floats(bits), splat(kCeilingSlope), splat(kCeilingAtZero));
  }

  // -log(1 - v)
  static Floats exponential(Floats v) {
    const Split x(1.0f - v);
    return minus_log(x.power == 0.0f ? -v : x.fraction, x.power);
  }

  static Floats gumbel(Floats exponential) {
    const Split x(exponential);
    return minus_log(x.fraction, x.power);
  }

 private:
  // x = (1 + fraction) * 2^power, with 1 + fraction in [sqrt(1/2), sqrt(2)).
  struct Split {
    explicit Split(Floats x) {
      const Ints e = Ints(Words(x) - 0x3f3504f3) >> 23;
      fraction = Floats(Words(x) - (Words(e) << 23)) - 1.0f, power = to_floats(e);
    }
    Floats fraction, power;
  };

  static Floats minus_log(Floats fraction, Floats power) {
    const Floats s = fraction / (fraction + 2.0f), square = s * s;
    Floats series = splat(2.0f / 9);
    for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = series * square + term;
    return power * -0.69314718f - s * series;
  }

  uint32_t k0_, k1_;
};

}  // namespace lantern
