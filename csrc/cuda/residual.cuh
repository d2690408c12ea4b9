// What is left of a node's distribution after some children were rejected.
#pragma once

#include "erasable.cuh"
#include "softmax.cuh"

namespace lantern {

// Taking the positive part of r - a q and then of r - b q equals taking it once for a + b, except
// at the rejected tokens, where r ends at 0. So the residual is never stored. It is
//     removed ? 0 : max(weight - level * q, 0),
// the row and one number, and its total is carried along instead of renormalising.
// `level` stays 0 unless the children were sampled from q.
template <class Row, bool kFromQ>
class Residual {
 public:
  float total = 0, level = 0;

  DEVICE Residual(const Row& row, Weight weight, Line q) : row_(row), weight_(weight), q_(q) {}

  // q times 2^64, so that `level` stays finite when only denormal probabilities are left.
  DEVICE float proposal(int column) const { return q_[column] * kLift; }

  DEVICE float operator[](int column) const {
    const float weight = weight_(row_[column]);
    return kFromQ && level > 0 ? less(weight, q_[column]) : weight;
  }

  // The sum of `proposal` over tokens that are not removed; NaN if any entry is not a probability.
  DEVICE float sum_proposal(Block& block) const {
    float mine = 0;
    const auto add = [&](float z, float q) {
      if (!(q >= 0 && q < INFINITY)) mine = NAN;
      if (!is_removed(z)) mine += q * kLift;
    };
    row_.each_group([&](int group, float4 z) {
      const float4 q = q_.group(group, 0);
      add(z.x, q.x), add(z.y, q.y), add(z.z, q.z), add(z.w, q.w);
    });
    return block.sum(mine);
  }

  // Sets `total` from a pass over the row.
  DEVICE void recount(Block& block) {
    float mine = 0;
    row_.each_group([&](int group, float4 z) {
      float4 r = make_float4(weight_(z.x), weight_(z.y), weight_(z.z), weight_(z.w));
      if (kFromQ && level > 0) {
        const float4 q = q_.group(group, 0);
        r = make_float4(less(r.x, q.x), less(r.y, q.y), less(r.z, q.z), less(r.w, q.w));
      }
      mine += (r.x + r.y) + (r.z + r.w);
    });
    mine_ = mine;
    total = counted_ = block.sum(mine);
  }

  // Accounts for removed mass without a pass. Returns false if that would lose too many digits.
  DEVICE bool subtract(float mass) {
    total -= mass, mine_ = -1;
    return total > counted_ / 8;
  }

  // Whether `draw` may be called: nothing was subtracted since the last pass.
  DEVICE bool counted() const { return mine_ >= 0; }

  // The lowest column whose cumulative share exceeds `uniform`, else the last with any mass. The
  // last pass's sums tell which warp's span holds it, so only that span is read again.
  DEVICE int draw(Block& block, float uniform) const {
    const float sum = block.warp_sums(mine_)[lane() % kWarps], goal = uniform * total;
    const float lower = __shfl_up_sync(kAllLanes, running_sum<kWarps>(sum), 1);
    const float before = lane() > 0 ? lower : 0;
    const bool reached = lane() < kWarps && before <= goal && sum > 0;
    const int owner = __reduce_max_sync(kAllLanes, reached ? lane() : 0);
    float earlier = __shfl_sync(kAllLanes, before, owner);

    // Columns short of the goal are mirrored about the row's end, so one minimum serves both cases.
    const int end = min(4 * (owner + 1) * row_.span, row_.width), mirror = 2 * row_.width;
    int best = mirror;
    for (int start = 4 * owner * row_.span; start < end; start += 2 * kThreads) {
      const int column = start + 2 * thread();
      float mass[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) mass[i] = column + i < end ? (*this)[column + i] : 0.0f;
      const Scan scan = block.scan(mass[0] + mass[1]);
      float running = earlier + scan.before;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        running += mass[i];
        if (mass[i] > 0) best = min(best, running > goal ? column + i : mirror - (column + i));
      }
      earlier += scan.total;
    }
    best = block.min(best);
    return min(best, mirror - best);
  }

 private:
  static constexpr float kLift = 0x1p64f;

  DEVICE float less(float weight, float q) const {
    return fmaxf(fmaf(-level, q * kLift, weight), 0);
  }

  const Row& row_;
  Weight weight_;
  Line q_;
  float counted_ = 0;  // the total at the last pass
  float mine_ = -1;    // this thread's part of it
};

}  // namespace lantern
