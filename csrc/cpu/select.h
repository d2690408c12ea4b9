// Finding where top-k and top-p cut a row, without sorting it. Every array here is a Buffer: it has
// room for a vector past its end, which may be overwritten.
#pragma once

#include <cfloat>

#include "runtime/operation.h"

namespace lantern {

// Copies the values that pass `test`, in order, and beside them the lanes of `partner(i)`. It may
// work in place, and the vector past the values' end must fail the test. Returns how many passed.
template <class T, class Test, class Partner>
inline int filter(const float* values, int count, Test test, Partner partner, float* kept_values,
                  T* kept_partners) {
  int64_t kept = 0, i = 0;
  // Loads come first: where a CPU may not guess a store's address, each would wait for the last.
  const auto step = [&](auto vectors) {
    Floats x[vectors];
    decltype(partner(0)) y[vectors];
    for (int j = 0; j < vectors; ++j, i += kLanes) x[j] = load(values + i), y[j] = partner(i);
    unsigned bits[vectors];
    for (int j = 0; j < vectors; ++j) bits[j] = bits_of(test(x[j]));
    for (int j = 0; j < vectors; ++j) {
      compress(kept_values + kept, x[j], bits[j]);
      if (kept_partners) compress(kept_partners + kept, y[j], bits[j]);
      kept += count_bits(bits[j]);
    }
  };
  while (i + 4 * kLanes <= count) step(std::integral_constant<int, 4>{});
  while (i < count) step(std::integral_constant<int, 1>{});
  return kept;
}

// Copies the values that are at least `floor`, and their columns. Without `columns` a value's
// column is its index.
inline int keep_from(float floor, float* values, const int32_t* columns, int count,
                     float* kept_values, int32_t* kept_columns) {
  store(values + count, splat(-kInfinity));
  const auto test = [least = splat(std::max(floor, -FLT_MAX))](Floats x) { return x >= least; };
  const auto listed = [columns](int i) { return load(columns + i); };
  const auto counted = [](int i) { return lane_ids() + i; };
  return columns ? filter(values, count, test, listed, kept_values, kept_columns)
                 : filter(values, count, test, counted, kept_values, kept_columns);
}

// A quickselect over vectors, for up to `capacity` values that are not NaN.
class Selector {
 public:
  explicit Selector(int capacity) : values_(capacity), weights_(capacity) {}

  // The k-th largest value, or the least if there are fewer.
  float kth(float* values, int count, int k) { return cut<false>(values, nullptr, count, k); }

  // The least value whose betters weigh less than `limit`, which is positive.
  float within(float* values, const float* weights, int count, double limit) {
    return cut<true>(values, weights, count, limit);
  }

  // A floor that somewhat more than k values probably reach, from a sample of them.
  float guess(const float* values, int count, int k) {
    if (count < 2048 || k > count / 2) return -kInfinity;
    constexpr int kRun = 16;
    const int runs = std::min(count / 8, 1024) / kRun, step = count / runs;
    for (int run = 0; run < runs; ++run)
      std::memcpy(values_ + run * kRun, values + run * step, kRun * sizeof(float));
    const float expected = 1.0f * k * runs * kRun / count;
    return kth(values_, runs * kRun, expected + 3 * __builtin_sqrtf(expected) + 3);
  }

 private:
  template <bool weighted>
  float cut(float* values, const float* weights, int count, double limit) {
    float floor = -kInfinity;
    while (count > 0 && limit > 0) {
      store(values + count, splat(kNaN));  // on neither side of any pivot
      const float pivot = choose_pivot(values, count);
      double above = 0, tied = 0;
      for (int first = 0; first < count; first += kBlock) {
        Floats greater = {}, equal = {};
        for (int i = first, end = std::min(count, first + kBlock); i < end; i += kLanes) {
          const Floats x = load(values + i), weight = weighted ? load(weights + i) : splat(1);
          greater += x > pivot ? weight : Floats{};
          equal += x == pivot ? weight : Floats{};
        }
        above += sum_of(greater), tied += sum_of(equal);
      }
      const bool rise = above >= limit;
      if (!rise) floor = pivot, limit -= above + tied;
      if (limit <= 0) break;

      const Floats side = splat(rise ? 1 : -1), edge = side * pivot;
      const auto beyond = [=](Floats x) { return x * side > edge; };
      const auto weight = [=](int i) { return weighted ? load(weights + i) : Floats{}; };
      count = filter(values, count, beyond, weight, values_, weighted ? weights_.data() : nullptr);
      values = values_, weights = weights_;
    }
    return floor;
  }

  // The median of three. They are scattered, so that no ordinary row is a bad case, and depend on
  // `count` alone, so that sums round alike whatever was selected before.
  static float choose_pivot(const float* values, uint32_t count) {
    const auto at = [&](uint32_t salt) { return values[uint64_t(count * salt) * count >> 32]; };
    const float a = at(0x9e3779b1), b = at(0x85ebca6b), c = at(0xc2b2ae35);
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  }

  static constexpr int kBlock = 64 * kLanes;  // summed in fp32 before the sum goes to fp64
  Buffer<float> values_, weights_;
};

// The entries of a row that the filters have kept so far. Those at -inf pass no filter.
class Survivors {
 public:
  explicit Survivors(int width)
      : width(width), kept_values_(width), kept_columns_(width), selector_(width) {}

  void reset(float* row) { values = row, columns = nullptr, count = width; }

  // Keeps the k best, and any that tie with the last of them.
  void keep_top(int k) {
    if (!columns) {
      float* const row = values;
      keep(selector_.guess(row, width, k));
      if (count < k) reset(row), keep(-kInfinity);
    }
    if (count > k) keep(selector_.kth(values, count, k));
  }

  // Keeps each one whose betters weigh less than `limit`.
  void keep_within(const float* weights, double limit) {
    keep(selector_.within(values, weights, count, limit));
  }

  int column(int survivor) const { return columns ? columns[survivor] : survivor; }
  Ints columns_from(int survivor) const {
    return columns ? load(columns + survivor) : lane_ids() + survivor;
  }

  // A column's index among the survivors, or -1.
  int survivor(int column) const {
    if (!columns) return column;
    const int32_t* found = std::lower_bound(columns, columns + count, column);
    return found < columns + count && *found == column ? found - columns : -1;
  }

  const int width;
  // In ascending order of column. Until a filter has run, `values` is the whole row and `columns`
  // is null.
  float* values = nullptr;
  const int32_t* columns = nullptr;
  int count = 0;

 private:
  void keep(float floor) {
    count = keep_from(floor, values, columns, count, kept_values_, kept_columns_);
    values = kept_values_, columns = kept_columns_;
  }

  Buffer<float> kept_values_;
  Buffer<int32_t> kept_columns_;
  Selector selector_;
};

}  // namespace lantern
