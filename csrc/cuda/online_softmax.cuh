// A warp's softmax-weighted sums of values for 16 queries, built up a tile of keys at a time.
//
// A lane holds parts of two queries, eight apart, called its halves. In every fragment of four
// floats, entries 0 and 1 belong to half 0, and entries 2 and 3 to half 1.
#pragma once

#include "softmax.cuh"
#include "tile.cuh"

namespace lantern {

// Products of the queries with a tile's keys, eight keys to a fragment.
using Scores = float[kTileRows / 8][4];

template <int kDtype, int kColumns>
class OnlineSoftmax {
 public:
  // Fragments in a saved state. A block's are interleaved, so that its accesses coalesce.
  static constexpr int kSavedFragments = kColumns / 8 + 1;

  // Adds a tile of `values`, with weights 2^(rate * score). `rate` is positive. `scores` is spent.
  DEVICE void add(Scores& scores, float rate, const TileAccess<kColumns>& access, unsigned values) {
    float rates[2] = {rate, rate};
    keep_in_range(scores, rates);
#pragma unroll
    for (int down = 0; down < kTileRows / 16; ++down) {
      // Two fragments of a product, side by side, are laid out as one left operand is.
      unsigned weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i % 2;
        const float* pair = scores[2 * down + i / 2] + 2 * half;
        weights[i] = pack<kDtype>(power_of_two(fmaf(pair[0], rates[half], -level_[half])),
                                  power_of_two(fmaf(pair[1], rates[half], -level_[half])));
      }
      // A product with ones sums the weights across lanes, and sums them as they were rounded.
      multiply_add<kDtype>(total_, weights, kOnes, kOnes);
#pragma unroll
      for (int across = 0; across < kColumns / 16; ++across) {
        unsigned blocks[4];
        access.values(blocks, values, down, across);
        multiply_add<kDtype>(sums_[2 * across], weights, blocks[0], blocks[1]);
        multiply_add<kDtype>(sums_[2 * across + 1], weights, blocks[2], blocks[3]);
      }
    }
  }

  // Makes every result NaN, here and in any state that this one is merged into.
  DEVICE void invalidate() {
    total_[0] = NAN;
    total_[2] = NAN;
  }

  DEVICE bool valid(int half) const { return total_[2 * half] == total_[2 * half]; }

  DEVICE void save(float4* to) const {
    to[0] = make_float4(level_[0], level_[1], total_[0], total_[2]);
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      to[(i + 1) * kTileThreads] = make_float4(sums_[i][0], sums_[i][1], sums_[i][2], sums_[i][3]);
    }
  }

  // Adds a state that another block saved, so the loads must bypass this multiprocessor's L1.
  DEVICE void merge(const float4* from) {
    float4 saved[kSavedFragments];
#pragma unroll
    for (int i = 0; i < kSavedFragments; ++i) saved[i] = __ldcg(from + i * kTileThreads);
    raise(0, fmaxf(level_[0], saved[0].x));
    raise(1, fmaxf(level_[1], saved[0].y));
    const float top = power_of_two(saved[0].x - level_[0]);
    const float bottom = power_of_two(saved[0].y - level_[1]);
    total_[0] += top * saved[0].z;
    total_[2] += bottom * saved[0].w;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      sums_[i][0] += top * saved[i + 1].x;
      sums_[i][1] += top * saved[i + 1].y;
      sums_[i][2] += bottom * saved[i + 1].z;
      sums_[i][3] += bottom * saved[i + 1].w;
    }
  }

  // Writes this lane's columns of one query's result. `row` has room for an even number.
  DEVICE void write(int half, uint16_t* row, int width) const {
    const float share = 1 / total_[2 * half];
    const int first = threadIdx.x % 4 * 2;
    unsigned* pairs = reinterpret_cast<unsigned*>(row + first);
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float* pair = sums_[i] + 2 * half;
      if (8 * i < width - first) pairs[4 * i] = pack<kDtype>(share * pair[0], share * pair[1]);
    }
  }

 private:
  static constexpr unsigned kOnes = kDtype == kFloat16 ? 0x3c003c00 : 0x3f803f80;

  // A weight may reach 2^kHeadroom, which fp16 holds with ease. So a level follows the highest
  // score only in large steps, and most tiles need neither shuffles nor rescaling.
  static constexpr float kHeadroom = 8;

  // A level is a rounded product, and `add` subtracts it from exact ones. Past this size the
  // rounding error could leave the exponent's range, so all of that query's products are rounded.
  static constexpr float kCoarseLevel = 0x1p20f;

  DEVICE void keep_in_range(Scores& scores, float (&rates)[2]) {
    float highest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = scores[0][2 * half];
#pragma unroll
      for (int i = 1; i < kTileRows / 4; ++i) {
        highest[half] = fmaxf(highest[half], scores[i / 2][2 * half + i % 2]);
      }
      highest[half] *= rates[half];
    }
    const float excess = fmaxf(highest[0] - level_[0], highest[1] - level_[1]);
    const float size = fmaxf(fabsf(level_[0]), fabsf(level_[1]));
    if (!__any_sync(kAllLanes, (excess > kHeadroom) | (size > kCoarseLevel))) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = highest[half];
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
      // Each query decides for itself, so its rounding does not depend on the others in its warp.
      raise(half, peak - level_[half] > kHeadroom ? peak : level_[half]);
      if (fabsf(level_[half]) > kCoarseLevel) round_products(scores, half, rates[half]);
    }
  }

  static DEVICE void round_products(Scores& scores, int half, float& rate) {
#pragma unroll
    for (int i = 0; i < kTileRows / 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = __fmul_rn(score, rate);
    }
    rate = 1;
  }

  DEVICE void raise(int half, float level) {
    const float fade = power_of_two(level_[half] - level);
    level_[half] = level;
    total_[2 * half] *= fade;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      sums_[i][2 * half] *= fade;
      sums_[i][2 * half + 1] *= fade;
    }
  }

  // The exponent that has weight 1. It starts finite: a split may hold no key that a query sees.
  float level_[2] = {-FLT_MAX, -FLT_MAX};
  float total_[4] = {};  // only entries 0 and 2 are used
  float sums_[kColumns / 8][4] = {};
};

}  // namespace lantern
