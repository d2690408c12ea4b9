// What is left of a node's distribution after some children were rejected.
#pragma once

#include "softmax.cuh"

namespace lantern {

__host__ DEVICE int mask_words(int width) { return (width + 127) / 128 * 4; }

// Taking the positive part of r - a q and then of r - b q equals taking it once for a + b, except
// at the rejected tokens, where r ends at 0. So the residual is never stored. It is
//     removed ? 0 : max(weight - level * q, 0),
// a bit a token and one number, and its total is carried along instead of renormalising.
template <class Row>
class Residual {
 public:
  float total = 0, level = 0;

  // `q` is empty when the children were chosen. `removed` must be clear.
  DEVICE Residual(const Row& row, Weight weight, Line q, unsigned* removed)
      : row_(row), weight_(weight), q_(q), removed_(removed) {}

  // q times 2^64, so that `level` stays finite when only denormal probabilities are left.
  DEVICE float proposal(int column) const { return q_[column] * kLift; }

  DEVICE float original(int column) const { return weight_(row_[column]); }

  DEVICE float operator[](unsigned column) const {
    if (removed_[column / 32] >> column % 32 & 1) return 0;
    return level > 0 ? less(original(column), q_[column]) : original(column);
  }

  // Returns whether the token was removed already.
  DEVICE bool remove(unsigned column) {
    return atomicOr(&removed_[column / 32], 1u << column % 32) >> column % 32 & 1;
  }

  DEVICE void restore(unsigned column) { atomicAnd(&removed_[column / 32], ~(1u << column % 32)); }

  // The sum of `proposal` over tokens that are not removed; NaN if any entry is not a probability.
  DEVICE float sum_proposal(Block& block) const {
    float mine = 0;
#pragma unroll 2
    for (int group = thread(); group < groups_of(row_.width); group += kThreads) {
      const unsigned gone = removed_in(group);
      spread(group, q_.group(group, 0), [&](int column, float q) {
        if (!(q >= 0 && q < INFINITY)) mine = NAN;
        if (!(gone >> column % 4 & 1)) mine += q * kLift;
      });
    }
    return block.sum(mine);
  }

  // Sets `total` from a pass over the row.
  DEVICE void recount(Block& block) {
    float mine = 0;
    row_.each_group([&](int group, float4 z) {
      float4 r = make_float4(weight_(z.x), weight_(z.y), weight_(z.z), weight_(z.w));
      if (level > 0) {
        const float4 q = q_.group(group, 0);
        r = make_float4(less(r.x, q.x), less(r.y, q.y), less(r.z, q.z), less(r.w, q.w));
      }
      if (const unsigned gone = removed_in(group)) {
        r = make_float4(gone & 1 ? 0 : r.x, gone & 2 ? 0 : r.y, gone & 4 ? 0 : r.z,
                        gone & 8 ? 0 : r.w);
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
    const float* sums = block.warp_sums(mine_);
    const float goal = uniform * total;
    float running = 0, earlier = 0;
    int owner = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      if (running <= goal && sums[w] > 0) owner = w, earlier = running;
      running += sums[w];
    }
    const int end = min(4 * (owner + 1) * row_.span, row_.width);
    float first = INFINITY, last = 0;  // columns, which fp32 holds exactly
    for (int start = 4 * owner * row_.span; start < end; start += 2 * kThreads) {
      const int column = start + 2 * thread();
      float mass[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) mass[i] = column + i < end ? (*this)[column + i] : 0.0f;
      const Scan<float> scan = block.scan(mass[0] + mass[1]);
      running = earlier + scan.before;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        running += mass[i];
        if (mass[i] > 0) last = column + i;
        if (mass[i] > 0 && running > goal) first = fminf(first, column + i);
      }
      earlier += scan.total;
    }
    const float2 most = block.max(-first, last);
    return static_cast<int>(fminf(-most.x, most.y));
  }

 private:
  static constexpr float kLift = 0x1p64f;

  DEVICE float less(float weight, float q) const {
    return fmaxf(fmaf(-level, q * kLift, weight), 0);
  }

  DEVICE unsigned removed_in(unsigned group) const {
    return removed_[group / 8] >> group % 8 * 4 & 15;
  }

  const Row& row_;
  Weight weight_;
  Line q_;
  unsigned* removed_;
  float counted_ = 0;  // the total at the last pass
  float mine_ = -1;    // this thread's part of it
};

}  // namespace lantern
