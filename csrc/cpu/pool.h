// Pooling a token's neighbors within a budget.
#pragma once

#include "runtime/operation.h"

namespace lantern {

struct Pool {
  double mass = 0;
  int size = 0;
};

// The fields of lantern_kernels.arguments.Pooling, for rows of `width` columns from token `lo`.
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

  // Starts to fetch a listed column's nearest neighbors: a table is far larger than any cache.
  void prefetch(int column) const {
    for (int rank = 0; rank < std::min(neighbors(), 64); rank += 16)
      __builtin_prefetch(table_.address(column - shift_, rank));
  }

  // The longest prefix of a listed column's neighbors whose mass is at most `budget`.
  // `mass_of(rank, column)` is asked of those in the row, up to the first that does not fit.
  template <class Mass>
  Pool pool(int column, float budget, Mass mass_of) const {
    return with_index_type(table_.dtype, [&](auto type) {
      const auto* entries = table_.pointer<decltype(type)>(column - shift_);
      const int64_t step = table_.stride(1), shift = shift_;
      const int64_t least = std::max<int64_t>(0, -shift), limit = width_ - shift;
      double mass = 0;
      int rank = 0;
      for (const int end = neighbors(); rank < end; ++rank) {
        const int64_t entry = entries[rank * step];
        const double more =
            entry >= least && entry < limit ? mass + mass_of(rank, entry + shift) : mass;
        if (!(float(more) <= budget)) break;
        mass = more;
      }
      return Pool{mass, rank};
    });
  }

  const RuleKind kind;
  const Tensor value;  // [B]: delta or the ratio

 private:
  Tensor table_;  // [C,k]; row j and entry j mean column j + shift_
  int64_t shift_;
  int width_;
};

}  // namespace lantern
