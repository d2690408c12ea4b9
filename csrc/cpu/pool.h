// Pooling a token's neighbors within a budget.
#pragma once

#include "runtime/operation.h"

namespace lantern {

struct Pool {
  double mass = 0;
  int size = 0;
};

// The fields of lantern_kernels.core.arguments.Pooling, for rows of `width` columns from token `lo`.
class Pooling {
 public:
  Pooling(const Named& a, int lo, int width)
      : kind(RuleKind(a.integer("kind"))),
        value(a.get("budget")),
        table_(a.get("neighbors")),
        shift_(a.integer("offset") - lo),
        width_(width) {}

  bool valid(int64_t request) const {
    const float x = value.real(request);
    return kind == kLanternPP ? x >= 1 && x < kInfinity : x >= 0 && x <= 1;
  }

  // For a first candidate of probability `own`, chosen and not sampled.
  double budget(int64_t request, double own) const {
    return kind == kLanternPP ? (value.real(request) - 1) * own : value.real(request);
  }

  int neighbors() const { return table_ ? table_.size(1) : 0; }
  bool lists(int column) const {
    return neighbors() && column >= shift_ && column - shift_ < table_.size(0);
  }

  // Starts to fetch a column's neighbors, if it has any: a table is far larger than any cache.
  void prefetch(int column) const {
    if (!lists(column) || table_.stride(1) != 1) return;
    const char* row = table_.address(column - shift_);
    const int bytes = std::min(neighbors() * table_.item_size(), 512);
    for (int at = 0; at < bytes; at += 64) __builtin_prefetch(row + at);
  }

  // The longest prefix of a listed column's neighbors whose mass is at most `budget`. An entry
  // outside the row has no mass, nor has the column itself.
  // `masses_of(columns)` weighs a vector of them. `join(masses, bits)` is told which of
  // those lanes are in the pool and have mass. The pool may be cut short once it exceeds `enough`.
  template <class Masses, class Join>
  Pool pool(int column, float budget, double enough, Masses masses_of, Join join) const {
    const Tensor entries = table_[column - shift_];
    const int end = neighbors(), shift = shift_, least = std::max(0, -shift),
              limit = width_ - shift;
    double mass = 0;
    for (int rank = 0; rank < end; rank += kLanes) {
      const Ints entry = entries_from(entries, rank);
      const Ints inside = (entry >= least) & (entry < limit) & (entry != column - shift);
      const Ints columns = Ints(Words(entry) + shift) & inside;
      const Floats masses = inside ? masses_of(columns) : Floats{};
      const unsigned massive = bits_of(masses > 0.0f);
      const double more = mass + sum_of(masses);
      if (float(more) <= budget) {
        join(masses, massive), mass = more;
        if (mass > enough) return {mass, std::min(rank + kLanes, end)};
        continue;
      }
      int lane = 0;
      for (; lane < kLanes && float(mass + masses[lane]) <= budget; ++lane) mass += masses[lane];
      join(masses, massive & ((1 << lane) - 1));
      if (lane < kLanes) return {mass, rank + lane};
    }
    return {mass, end};
  }

  const RuleKind kind;
  const Tensor value;  // [B]: delta or the ratio

 private:
  // -1 stands for what is past the end, or beyond any vocabulary.
  static Ints entries_from(const Tensor& entries, int rank) {
    const int lanes = std::min<int64_t>(kLanes, entries.size(0) - rank);
    if (lanes == kLanes && entries.dtype == kInt32 && entries.stride(0) == 1)
      return load(reinterpret_cast<const int32_t*>(entries.data) + rank);
    int32_t some[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t entry = lane < lanes ? entries.integer(rank + lane) : -1;
      some[lane] = entry == int32_t(entry) ? entry : -1;
    }
    return load(some);
  }

  Tensor table_;  // [C,k]; row j and entry j mean column j + shift_
  int64_t shift_;
  int width_;
};

}  // namespace lantern
