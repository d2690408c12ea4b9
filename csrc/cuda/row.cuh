// A request's settings, and passes over a row of z.
#pragma once

#include "guide.cuh"

namespace lantern {

struct Filters {
  float cfg_scale, temperature, top_k, top_p;

  DEVICE Filters(const Logits& logits, int request)
      : cfg_scale(setting(logits.cfg_scale, request)),
        temperature(setting(logits.temperature, request)),
        top_k(setting(logits.top_k, request)),
        top_p(setting(logits.top_p, request)) {}

  DEVICE bool valid(bool guided) const {
    return (guided ? fabsf(cfg_scale) < INFINITY : cfg_scale == 1) && temperature >= 0 &&
           temperature < INFINITY && top_k >= -1 && top_p > 0 && top_p <= 1;
  }

  DEVICE bool greedy() const { return temperature == 0; }
};

__host__ DEVICE int groups_of(unsigned width) { return (width + 3) / 4; }

// Calls visit(column, value) for the four columns of a group.
template <class Visit>
DEVICE void spread(int group, float4 values, Visit visit) {
  visit(4 * group, values.x);
  visit(4 * group + 1, values.y);
  visit(4 * group + 2, values.z);
  visit(4 * group + 3, values.w);
}

// Groups a thread in the window of a row that is not held. Beside the bits of its removed tokens,
// a row of more than 327,680 columns leaves room for only one in the 99 KB of sm_86 and sm_89.
__host__ DEVICE int window_groups(int width) { return width <= 327680 ? kBatch : 1; }
__host__ DEVICE int window_bytes(int width) { return 16 * window_groups(width) * kThreads; }

// Out of line, since every pass over a row that is not held calls it.
static __device__ __noinline__ Range fill_window(Guide guide, int first, int count, float4* window,
                                                 Range range) {
  return guide.fill(first, count, window + thread(), kThreads, range);
}

// A row that is kHeld lives in shared memory. One that is too long for that is computed again
// from L2 on each pass, through a small window, which moves no more bytes than a scratch copy
// would and needs no memory. Both visit the same values in the same order.
template <bool kHeld>
class Row {
 public:
  const int width;
  const int span;  // each warp owns this many consecutive groups

  // `memory` holds the row, or window_bytes(width).
  DEVICE Row(const Logits& logits, int request, int row, float cfg_scale, float4* memory)
      : width(logits.width),
        span((groups_of(width) + kThreads - 1u) / kThreads * 32),
        guide_(logits, request, row, cfg_scale),
        memory_(memory) {}

  // Reads the row, before any other use. Returns whether it is sound, and its unmasked range.
  DEVICE bool read(Block& block, Range& range) const {
    Range mine;
    each_batch([&](int first, int count) {
      mine = kHeld ? guide_.fill(first, count, memory_ + first, 32, mine)
                   : fill_window(guide_, first, count, memory_, mine);
    });
    const float2 most = block.max(mine.high, -mine.low);
    range = {-most.y, most.x};
    return fabsf(most.x) < INFINITY;
  }

  // Calls visit(group, z) for this thread's groups. Columns past the end are masked.
  template <class Visit>
  DEVICE void each_group(Visit visit) const {
    if (kHeld) {
      int group = begin();
#pragma unroll 1
      for (; group + 32 * (kBatch - 1) < end(); group += 32 * kBatch) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) visit(group + 32 * i, memory_[group + 32 * i]);
      }
#pragma unroll 1
      for (; group < end(); group += 32) visit(group, memory_[group]);
      return;
    }
    each_batch([&](int first, int count) {
      fill_window(guide_, first, count, memory_, Range());
#pragma unroll 1
      for (int i = 0; i < count; ++i) visit(first + 32 * i, memory_[i * kThreads + thread()]);
    });
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
    each_group([&](int group, float4 z) { spread(group, z, visit); });
  }

  DEVICE float operator[](int column) const {
    return kHeld ? reinterpret_cast<const float*>(memory_)[column] : guide_.at(column);
  }

  // Whether a column may not pool. A whole warp calls it.
  DEVICE bool masked(int column, float peak) const {
    return guide_.masked(column, (*this)[column], peak);
  }

 protected:
  DEVICE int begin() const { return warp() * span + lane(); }
  DEVICE int end() const { return min((warp() + 1) * span, groups_of(width)); }

  template <class Visit>
  DEVICE void each_batch(Visit visit) const {
    const int batch = kHeld ? kBatch : window_groups(width);
#pragma unroll 1
    for (int first = begin(), last = end(); first < last; first += 32 * batch) {
      visit(first, min(batch, (last - first + 31) >> 5));
    }
  }

  Guide guide_;
  float4* memory_;
};

}  // namespace lantern
