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

// 2^x, with results below 2^-126 as 0, which takes one instruction and not four.
DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126 ? 0.0f : exp2f(x);
#endif
}

// The likeliest token weighs 1, and a token below `floor` weighs 0.
struct Weight {
  float peak, rate, floor;

  DEVICE float operator()(float z) const {
    return power_of_two(z >= floor ? (z - peak) * rate : -INFINITY);
  }
};

template <class Row>
DEVICE float total_weight(Block& block, const Row& row, Weight weight) {
  float mine = 0;
  row.each([&](int, float z) { mine += weight(z); });
  return block.sum(mine);
}

// Unsigned integers in the order of the floats. Adding 0 turns -0 into +0.
DEVICE unsigned ordered(float z) { return flip(__float_as_int(__fadd_rn(z, 0.0f))) ^ 0x80000000u; }

// Two ways to spread a range over the bins, highest first. Even steps in value suit logits and
// cost two instructions. What lies far below the range, masks included, shares the last bin.
struct ByValue {
  // Floats from 2 to 4 are kStep apart, so rounding to one leaves the nearest bin in its low bits.
  static constexpr float kStep = 0x1p-22f;
  float scale, offset;

  DEVICE explicit ByValue(Range range)
      : scale((kBins - 4) * kStep / (range.high - range.low)),
        offset(fmaf(range.high, scale, 2 + kStep)) {}

  // False if the range is too wide for a float, or too narrow for its distance from 0.
  DEVICE bool usable() const { return scale >= FLT_MIN && fabsf(offset) < 4; }

  DEVICE bool holds(float) const { return true; }

  DEVICE unsigned operator()(float z) const {
    const float bin = fminf(fmaf(z, -scale, offset), 2 + (kBins - 1) * kStep);
    return __float_as_uint(bin) - __float_as_uint(2);
  }

  DEVICE bool in_range(unsigned bin) const { return bin < kBins - 1; }

  // For a bin that is `in_range`.
  DEVICE bool in_bin(float z, unsigned bin) const {
    return fmaf(z, -scale, offset) == 2 + bin * kStep;
  }
};

// Even steps in the bit pattern suit nothing, but shrink any range to one value in three rounds.
struct ByBits {
  Range range;
  unsigned top, shift;

  DEVICE explicit ByBits(Range range) : range(range) {
    top = ordered(range.high);
    shift = max(0, 21 - __clz(top - ordered(range.low)));
    static_assert(kBins == 1 << (32 - 21));
  }

  DEVICE bool holds(float z) const { return z >= range.low && z <= range.high; }
  DEVICE unsigned operator()(float z) const { return (top - ordered(z)) >> shift; }
  DEVICE bool in_range(unsigned) const { return true; }
  DEVICE bool in_bin(float z, unsigned bin) const { return holds(z) & ((*this)(z) == bin); }
};

// Finds the lowest z such that the tokens above it count for less than goal(sum of all counts).
// Counts are integers, so the order of the atomics cannot change the answer.
template <class Row, class Count, class Goal>
struct Selection {
  Block& block;
  SelectStorage& s;
  const Row& row;
  Count count_of;
  Goal goal;
  unsigned wanted = 0;  // what the tokens still in the range must supply; 0 before the first round

  DEVICE float within(Range range) {
    const float floor = range.low;
    if (const ByValue bin_of(range); bin_of.usable()) range = narrow(bin_of, floor);
    while (range.low < range.high) range = narrow(ByBits(range), floor);
    return fmaxf(range.low, floor);
  }

  // Sets `bin` and `above` from each thread's four bins. Returns false if all hold too little.
  DEVICE bool find_bin(uint4 mine) {
    const unsigned sum = mine.x + mine.y + mine.z + mine.w;
    const unsigned warp_sum = __reduce_add_sync(kAllLanes, sum);
    const unsigned theirs = block.share(warp_sum)[lane() % kWarps];
    const unsigned total = __reduce_add_sync(kAllLanes, lane() < kWarps ? theirs : 0);
    if (wanted == 0) wanted = goal(total);
    if (wanted > total) return false;
    unsigned above = __reduce_add_sync(kAllLanes, lane() < warp() ? theirs : 0);
    if (above < wanted && wanted <= above + warp_sum) {
      above += running_sum(sum) - sum;
      const unsigned counts[4] = {mine.x, mine.y, mine.z, mine.w};
#pragma unroll
      for (int i = 0; i < 4; above += counts[i++]) {
        if (above < wanted && wanted <= above + counts[i])
          s.bin = 4 * thread() + i, s.above = above;
      }
    }
    __syncthreads();
    return true;
  }

  // Returns the range of the bin that holds the answer, or the answer as a range of one value.
  template <class Binning>
  DEVICE Range narrow(Binning bin_of, float floor) {
    uint4& my_bins = reinterpret_cast<uint4*>(s.bins)[thread()];
    my_bins = make_uint4(0, 0, 0, 0);
    if (thread() == 0) s.finalist_count = 0;
    __syncthreads();
    row.each([&](int, float z) {
      const unsigned count = count_of(z);
      if (count > 0 && bin_of.holds(z)) atomicAdd(&s.bins[bin_of(z)], count);
    });
    __syncthreads();

    if (!find_bin(my_bins)) return {floor, floor};
    const unsigned bin = s.bin;
    if (!bin_of.in_range(bin)) return {floor, floor};
    wanted -= s.above;
    float low = INFINITY, high = -INFINITY;
    const auto in_bin = [&](float z) { return bin_of.in_bin(z, bin); };
    row.each_group([&](int group, float4 four) {
      if (!(in_bin(four.x) | in_bin(four.y) | in_bin(four.z) | in_bin(four.w))) return;
      spread(group, four, [&](int, float z) {
        if (!in_bin(z)) return;
        const unsigned place = atomicAdd(&s.finalist_count, 1u);
        if (place < kThreads) s.finalists[place] = z;
        low = fminf(low, z), high = fmaxf(high, z);
      });
    });
    __syncthreads();

    // If they are few enough, rank them exactly, a thread each.
    const int finalists = s.finalist_count;
    if (finalists <= kThreads) {
      low = INFINITY;
      if (thread() < finalists) {
        const float z = s.finalists[thread()];
        unsigned higher = 0;
#pragma unroll 4
        for (int i = 0; i < finalists; ++i) {
          if (s.finalists[i] > z) higher += count_of(s.finalists[i]);
        }
        if (higher < wanted) low = z;
      }
    }
    const float2 most = block.max(high, -low);
    return {-most.y, finalists <= kThreads ? -most.y : most.x};
  }
};

template <class Row, class Count, class Goal>
DEVICE float select(Block& block, SelectStorage& s, const Row& row, Range range, Count count_of,
                    Goal goal) {
  return Selection<Row, Count, Goal>{block, s, row, count_of, goal}.within(range);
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
    // Fixed point, with room for the rounding.
    const float unit = 0x1p31f / total_weight(block, row, weight);
    weight.floor = select(
        block, s, row, {weight.floor, range.high},
        [&](float z) { return __float2uint_rn(weight(z) * unit); },
        [&](unsigned total) { return static_cast<unsigned>(ceil(double(filters.top_p) * total)); });
  }
  return weight;
}

}  // namespace lantern
