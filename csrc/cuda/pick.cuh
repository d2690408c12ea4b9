// A row's k best tokens under shared noise.
//
// Noise is expensive, and few tokens can win. So each thread scores only its likeliest token, and
// those scores set a bar that k tokens are known to meet. Any other token is scored only if its
// logit, and then a ceiling on its noise, leave it a chance to meet the bar too.
#pragma once

#include "noise.cuh"
#include "softmax.cuh"

namespace lantern {

struct Choice {
  float score;
  int column;

  DEVICE bool beats(Choice other) const {
    return (score > other.score) | ((score == other.score) & (column < other.column));
  }
};

struct alignas(16) PickStorage {
  BlockStorage block;
  SelectStorage select;        // once the filters are known, its bins list the columns they keep
  Choice finalists[kThreads];  // those that meet the bar, in no order
  Choice best[32];             // the result
  unsigned kept_count, finalist_count;
};

// A token's score: (z - peak) / temperature + noise.
struct Scorer {
  NoiseRow noise;
  int first;  // the token in column 0
  float peak;
  float rate;        // 1 / temperature, or 1 when greedy
  float most_noise;  // 0 when greedy

  DEVICE float scaled(float z) const { return __fmul_rn(z - peak, rate); }

  DEVICE float operator()(int column, float z) const {
    return most_noise > 0 ? scaled(z) + noise[first + column] : scaled(z);
  }

  // Upper bounds on the score. Rounding is monotonic, so they need no margin for the sum.
  DEVICE float ceiling(float z) const { return scaled(z) + most_noise; }
  DEVICE float ceiling(int column, float z) const {
    return scaled(z) + noise.ceiling(first + column);
  }
};

template <class Row>
struct Picker {
  PickStorage& s;
  const Row& row;
  Scorer scorer;
  float floor;  // the filters keep z from here up
  int k;

  // Fills `s.best` as far as there are tokens, and ends with a barrier.
  DEVICE void run(bool filtered) const {
    if (thread() == 0) s.kept_count = s.finalist_count = 0;
    Choice bar = {first_bar(), INT_MAX};
    const int listed = filtered ? list_kept() : 0;
    while (true) {
      if (listed > 0) {
        collect_from_list(listed, bar);
      } else {
        collect_from_row(bar);
      }
      __syncthreads();
      const int finalists = s.finalist_count;
      rank(min(finalists, kThreads));
      __syncthreads();
      if (finalists <= kThreads) return;
      bar = s.best[k - 1];  // of those that there was room for, so it has risen
      if (thread() == 0) s.finalist_count = 0;
      __syncthreads();
    }
  }

  // A score that k tokens meet, or -inf: the k-th among the best scores of the 32 lanes.
  DEVICE float first_bar() const {
    Choice likeliest = {-INFINITY, 0};
    row.each([&](int column, float z) {
      if (z > likeliest.score) likeliest = {z, column};
    });
    const bool kept = likeliest.score >= floor;
    float* const scores = s.select.finalists;
    scores[thread()] = kept ? scorer(likeliest.column, likeliest.score) : -INFINITY;
    __syncthreads();
    float most = -INFINITY;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) most = fmaxf(most, scores[32 * w + lane()]);
    int mine = flip(__float_as_int(most));
    int top = __reduce_max_sync(kAllLanes, mine);
#pragma unroll 1
    for (int i = 1; i < k; ++i) {
      if (lane() + 1 == __ffs(__ballot_sync(kAllLanes, mine == top))) mine = INT_MIN;
      top = __reduce_max_sync(kAllLanes, mine);
    }
    return __int_as_float(flip(top));
  }

  // Lists the columns that the filters keep, so that no lane idles on a cut one. Returns how many
  // there are, or 0 if they do not fit.
  DEVICE int list_kept() const {
    row.each([&](int column, float z) {
      if (z < floor) return;
      const unsigned place = atomicAdd(&s.kept_count, 1u);
      if (place < kBins) s.select.bins[place] = column;
    });
    __syncthreads();
    return s.kept_count <= kBins ? s.kept_count : 0;
  }

  DEVICE void collect_from_list(int listed, Choice bar) const {
#pragma unroll 1
    for (int i = thread(); i < listed; i += kThreads) {
      const int column = s.select.bins[i];
      if (scorer.ceiling(column, row[column]) >= bar.score) collect(column, bar);
    }
  }

  DEVICE void collect_from_row(Choice bar) const {
    row.each_group([&](int group, float4 four) {
      if (greatest(four) < floor || scorer.ceiling(greatest(four)) < bar.score) return;
      unsigned hopeful = 0;  // a bit for each of the four
      spread(0, four, [&](int i, float z) {
        if ((z >= floor) & (scorer.ceiling(4 * group + i, z) >= bar.score)) hopeful |= 1 << i;
      });
#pragma unroll 1
      for (; hopeful; hopeful &= hopeful - 1) collect(4 * group + __ffs(hopeful) - 1, bar);
    });
  }

  DEVICE void collect(int column, Choice bar) const {
    const Choice choice = {scorer(column, row[column]), column};
    if (choice.score == -INFINITY || bar.beats(choice)) return;
    const unsigned place = atomicAdd(&s.finalist_count, 1u);
    if (place < kThreads) s.finalists[place] = choice;
  }

  // No two choices are equal, so the order of the atomics cannot change the result.
  DEVICE void rank(int finalists) const {
    if (thread() >= finalists) return;
    const Choice mine = s.finalists[thread()];
    int better = 0;
#pragma unroll 4
    for (int i = 0; i < finalists; ++i) better += s.finalists[i].beats(mine);
    if (better < k) s.best[better] = mine;
  }
};

}  // namespace lantern
