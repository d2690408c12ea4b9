// A row of guided logits z, with -inf at masked tokens.
#pragma once

#include "load.cuh"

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

struct Range {
  float low, high;
};

__host__ DEVICE int groups_of(int width) { return (width + 3) / 4; }

// Calls visit(column, value) for the four columns of a group.
template <class Visit>
DEVICE void spread(int group, float4 values, Visit visit) {
  visit(4 * group, values.x);
  visit(4 * group + 1, values.y);
  visit(4 * group + 2, values.z);
  visit(4 * group + 3, values.w);
}

// A row that is kHeld lives in shared memory. One that is too long for that is computed again
// from L2 on each pass, which moves no more bytes than a scratch copy would and needs no memory.
// Both visit the same values in the same order.
template <bool kHeld>
class Row {
 public:
  const int width;
  const int span;  // each warp owns this many consecutive groups

  DEVICE Row(const Logits& logits, int request, int row, float cfg_scale, float4* held)
      : width(logits.width),
        span((groups_of(width) + kThreads - 1) / kThreads * 32),
        cond_(logits.cond, request, row, logits.first, width),
        cfg_scale_(cfg_scale),
        held_(held) {
    if (logits.uncond.data) uncond_ = Line(logits.uncond, request, row, logits.first, width);
    cond_mask_ = cond_.lowest(), uncond_mask_ = uncond_.lowest();
  }

  // Reads the row, before any other use. Returns whether it is sound, and its unmasked range.
  DEVICE bool read(Block& block, Range& range) const {
    float low = INFINITY, high = -INFINITY;
    bool sound = true;
    stream(sound, [&](int group, float4 z) {
      if (kHeld) held_[group] = z;
      spread(group, z, [&](int, float value) {
        high = fmaxf(high, value);
        low = fminf(low, value == -INFINITY ? INFINITY : value);
      });
    });
    const float2 most = block.max(sound ? high : INFINITY, -low);
    range = {-most.y, most.x};
    return fabsf(most.x) < INFINITY;
  }

  // Calls visit(group, z) for this thread's groups. Columns past the end are masked.
  template <class Visit>
  DEVICE void each_group(Visit visit) const {
    if (kHeld) {
#pragma unroll 2
      for (int group = begin(), last = end(); group < last; group += 32) visit(group, held_[group]);
    } else {
      bool unused = true;
      stream(unused, visit);
    }
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
    each_group([&](int group, float4 z) { spread(group, z, visit); });
  }

  DEVICE float operator[](int column) const {
    if (kHeld) return reinterpret_cast<const float*>(held_)[column];
    bool unused = true;
    return uncond_ ? guide(cond_[column], uncond_[column], unused) : plain(cond_[column], unused);
  }

 private:
  DEVICE int begin() const { return warp() * span + lane(); }
  DEVICE int end() const { return min((warp() + 1) * span, groups_of(width)); }

  DEVICE float plain(float cond, bool& sound) const {
    sound &= cond < INFINITY;
    return cond <= cond_mask_ ? -INFINITY : cond;
  }

  DEVICE float guide(float cond, float uncond, bool& sound) const {
    // No fused multiply-add: every back end must round alike, or their ties would differ.
    const float mixed = __fadd_rn(uncond, __fmul_rn(cfg_scale_, cond - uncond));
    const float z = cfg_scale_ == 1 ? cond : mixed;
    const bool masked = (cond <= cond_mask_) | (uncond <= uncond_mask_);
    sound &= (cond < INFINITY) & (uncond < INFINITY) & (masked | (fabsf(z) < INFINITY));
    return masked ? -INFINITY : z;
  }

  template <class Visit>
  DEVICE void stream(bool& sound, Visit visit) const {
    constexpr int kInFlight = 4;
    for (int first = begin(), last = end(); first < last; first += 32 * kInFlight) {
      uint4 cond[kInFlight], uncond[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        cond[i] = cond_.fetch(first + 32 * i), uncond[i] = uncond_.fetch(first + 32 * i);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int group = first + 32 * i;
        if (group >= last) break;
        float4 z = cond_.unpack(cond[i], group, -INFINITY);
        if (uncond_) {
          const float4 u = uncond_.unpack(uncond[i], group, -INFINITY);
          z = make_float4(guide(z.x, u.x, sound), guide(z.y, u.y, sound), guide(z.z, u.z, sound),
                          guide(z.w, u.w, sound));
        } else {
          z = make_float4(plain(z.x, sound), plain(z.y, sound), plain(z.z, sound),
                          plain(z.w, sound));
        }
        visit(group, z);
      }
    }
  }

  Line cond_, uncond_;
  float cfg_scale_, cond_mask_, uncond_mask_;
  float4* held_;
};

}  // namespace lantern
