// Gumbel noise, by the steps of lantern_kernels/reference/noise.py and with its bits.
#pragma once

#include "threefry.h"

namespace lantern {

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
