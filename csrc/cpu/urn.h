// Weights to draw from, and to take entries out of.
#pragma once

#include "runtime/operation.h"

namespace lantern {

// The weights need not sum to 1. Each block has a subtotal, so that a draw or a removal reads one
// block, and the total is always a sum: no subtraction can cancel its digits.
class Urn {
 public:
  explicit Urn(int capacity) : weights_(capacity), subtotals_(capacity / kBlock + 1) {}

  // `weigh(i)` gives the vector from entry i on. Lanes past `count` are ignored.
  template <class Weigh>
  void fill(int count, const Weigh& weigh) {
    count_ = count;
    for (int block = 0; block < blocks(); ++block) sum_block(block, weigh);
    sum_subtotals();
  }

  // Takes `count` entries of a one-dimensional tensor from `first` on, each vector through `clean`.
  template <class Clean>
  void fill(const Tensor& row, int first, int count, Clean clean) {
    const bool in_place = row.dtype == kFloat32 && row.stride(0) == 1;
    if (!in_place) row.read(weights_, count, first);
    const float* from = in_place ? row.pointer<float>(first) : weights_.data();
    fill(count, [=](int i) { return clean(load_some(from + i, count - i)); });
  }

  // For after writes to `weights()`.
  void recount() { fill(count_, Stored{weights_}); }

  void remove(int index) {
    weights_[index] = 0;
    sum_block(index / kBlock, Stored{weights_});
    sum_subtotals();
  }

  // The first entry at which the cumulative share exceeds `uniform`. If rounding leaves none, the
  // last that has any weight; -1 if none has.
  int draw(float uniform) const {
    const double target = uniform * total_;
    double running = 0;
    int block = 0;
    for (; block < blocks() && running + subtotals_[block] <= target; ++block)
      running += subtotals_[block];
    for (int i = block * kBlock; i < count_; ++i)
      if ((running += weights_[i]) > target && weights_[i] > 0) return i;
    int last = count_ - 1;
    while (last >= 0 && !(weights_[last] > 0)) --last;
    return last;
  }

  float* weights() const { return weights_; }  // 0 from `count()` to the vector's end
  float operator[](int index) const { return weights_[index]; }
  int count() const { return count_; }
  double total() const { return total_; }

 private:
  static constexpr int kBlock = 256;

  struct Stored {
    const float* weights;
    Floats operator()(int i) const { return load(weights + i); }
  };

  int blocks() const { return (count_ + kBlock - 1) / kBlock; }

  template <class Weigh>
  void sum_block(int block, Weigh weigh) {
    float* const weights = weights_;
    const int end = std::min(count_, (block + 1) * kBlock);
    Floats sum = {};
    int i = block * kBlock;
    for (; i + kLanes <= end; i += kLanes) {
      const Floats x = weigh(i);
      store(weights + i, x), sum += x;
    }
    if (i < end) {
      const Floats x = lane_ids() < end - i ? weigh(i) : Floats{};
      store(weights + i, x), sum += x;
    }
    subtotals_[block] = sum_of(sum);
  }

  void sum_subtotals() {
    double total = 0;
    for (int block = 0; block < blocks(); ++block) total += subtotals_[block];
    total_ = total;
  }

  Buffer<float> weights_, subtotals_;
  int count_ = 0;
  double total_ = 0;
};

}  // namespace lantern
