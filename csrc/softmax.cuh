// Temperature, top-k and top-p, as a function from z to an unnormalised probability.
#pragma once

#include "row.cuh"

namespace lantern {

constexpr int kBins = 4 * kThreads;

struct alignas(16) SelectStorage {
  unsigned bins[kBins];
  float finalists[kThreads];
  unsigned finalist_count, bin, above;
};

// The likeliest token weighs 1, and a token below `floor` weighs 0.
struct Weight {
  float peak, rate, floor;

  DEVICE float operator()(float z) const { return z >= floor ? exp2f((z - peak) * rate) : 0.0f; }
};

// Unsigned integers in the order of the floats. Adding 0 turns -0 into +0.
DEVICE unsigned ordered(float z) {
  const unsigned bits = __float_as_uint(__fadd_rn(z, 0.0f));
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Spreads a range over the bins, highest first. Even steps in value suit logits. Even steps in
// the bit pattern suit nothing, but shrink any range to one value within three rounds.
struct Binning {
  Range range;
  bool by_bits;
  float scale;
  unsigned top, shift;

  DEVICE Binning(Range range, bool by_bits) : range(range), by_bits(by_bits) {
    scale = fminf((kBins - 1) / fminf(range.high - range.low, FLT_MAX), FLT_MAX);
    top = ordered(range.high);
    shift = max(0, 21 - __clz(top - ordered(range.low)));
    static_assert(kBins == 1 << (32 - 21));
  }

  DEVICE bool holds(float z) const { return z >= range.low && z <= range.high; }

  DEVICE unsigned operator()(float z) const {
    if (by_bits) return (top - ordered(z)) >> shift;
    return static_cast<int>(fminf((range.high - z) * scale, kBins - 1));
  }
};

// The lowest z in `range` such that the tokens above it count for less than goal(sum of all
// counts). Counts are integers, so the order of the atomics cannot change the answer.
template <class Row, class Count, class Goal>
DEVICE float select(Block& block, SelectStorage& s, const Row& row, Range range, Count count_of,
                    Goal goal) {
  unsigned wanted = 0;  // what the tokens still in `range` must supply
  for (bool first = true; range.low < range.high; first = false) {
    const Binning bin_of(range, !first);
    uint4& my_bins = reinterpret_cast<uint4*>(s.bins)[thread()];
    my_bins = make_uint4(0, 0, 0, 0);
    if (thread() == 0) s.finalist_count = 0;
    __syncthreads();
    row.each([&](int, float z) {
      if (bin_of.holds(z)) atomicAdd(&s.bins[bin_of(z)], count_of(z));
    });
    __syncthreads();

    const uint4 mine = my_bins;
    const Scan<unsigned> scan = block.scan(mine.x + mine.y + mine.z + mine.w);
    if (first) wanted = goal(scan.total);
    if (wanted > scan.total) break;
    const unsigned counts[4] = {mine.x, mine.y, mine.z, mine.w};
    unsigned above = scan.before;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (above < wanted && wanted <= above + counts[i]) s.bin = 4 * thread() + i, s.above = above;
      above += counts[i];
    }
    __syncthreads();

    const unsigned bin = s.bin;
    wanted -= s.above;
    float low = INFINITY, high = -INFINITY;
    row.each([&](int, float z) {
      if (bin_of.holds(z) && bin_of(z) == bin) {
        const unsigned place = atomicAdd(&s.finalist_count, 1u);
        if (place < kThreads) s.finalists[place] = z;
        low = fminf(low, z), high = fmaxf(high, z);
      }
    });
    __syncthreads();

    // Few enough to rank exactly, a thread each? Otherwise go round again on their range.
    const int finalists = s.finalist_count;
    if (finalists <= kThreads) {
      low = INFINITY;
      if (thread() < finalists) {
        const float z = s.finalists[thread()];
        unsigned higher = 0;
        for (int i = 0; i < finalists; ++i) {
          if (s.finalists[i] > z) higher += count_of(s.finalists[i]);
        }
        if (higher < wanted) low = z;
      }
    }
    const float2 most = block.max(high, -low);
    range = {-most.y, finalists <= kThreads ? -most.y : most.x};
  }
  return range.low;
}

// `range` is what Row::read found.
template <class Row>
DEVICE Weight softmax(Block& block, SelectStorage& s, const Row& row, Range range,
                      const Filters& filters) {
  constexpr float kLog2E = 1.44269504088896341f;
  if (filters.greedy()) return {range.high, kLog2E, range.low};
  Weight weight{range.high, fminf(kLog2E / filters.temperature, FLT_MAX), range.low};
  if (filters.top_k >= 1 && filters.top_k < row.width) {
    weight.floor = select(
        block, s, row, range, [](float) { return 1u; },
        [&](unsigned) { return static_cast<unsigned>(filters.top_k); });
  }
  if (filters.top_p < 1) {
    float mine = 0;
    row.each([&](int, float z) { mine += weight(z); });
    const float unit = 0x1p31f / block.sum(mine);  // fixed point, with room for the rounding
    weight.floor = select(
        block, s, row, {weight.floor, range.high},
        [&](float z) { return __float2uint_rn(weight(z) * unit); },
        [&](unsigned total) { return static_cast<unsigned>(ceil(double(filters.top_p) * total)); });
  }
  return weight;
}

}  // namespace lantern
