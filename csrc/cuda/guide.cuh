// Classifier-free guidance: two rows of logits to z, with -inf at hard masks.
#pragma once

#include "load.cuh"

namespace lantern {

constexpr int kBatch = 4;  // groups that a thread loads before it uses any

// The range of the unmasked z that a thread has seen. A fault makes `high` infinite.
struct Range {
  float low = INFINITY, high = -INFINITY;
};

DEVICE float least(float4 v) { return fminf(fminf(v.x, v.y), fminf(v.z, v.w)); }
DEVICE float greatest(float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); }

class Guide {
 public:
  DEVICE Guide(const Logits& logits, int request, int row, float scale)
      : cond_(logits.cond, request, row, logits.first, logits.width), scale_(scale) {
    quick_groups_ = cond_.vectors;
    if (!logits.uncond.data) return;
    uncond_ = Line(logits.uncond, request, row, logits.first, logits.width);
    const bool simple = uncond_.dtype == cond_.dtype && scale != 1 && fabsf(scale) < 1e18f;
    quick_groups_ = simple ? min(cond_.vectors, uncond_.vectors) : 0;
  }

  DEVICE float at(int column) const {
    Range unused;
    return careful(cond_[column], uncond_ ? uncond_[column] : 0.0f, unused);
  }

  // Whether a column may not pool: see lantern_kernels/reference/masks.py. A whole warp calls it,
  // each lane with a column of its own and that column's z.
  DEVICE bool masked(int column, float z, float peak) const {
    bool found = peak - z > kMaskGap;
    if (!uncond_) return found;
    found |= stand_in(cond_, column, !found);
    return found | stand_in(uncond_, column, !found);
  }

  // Writes z for groups first, first + 32, ... to out[0], out[stride], ...: `count` of them, at
  // most kBatch. Returns `range` widened by them.
  DEVICE Range fill(int first, int count, float4* out, int stride, Range range) const {
    if (count == kBatch && quick<kBatch>(first, out, stride, range)) return range;
#pragma unroll 1
    for (int i = 0; i < count; ++i, first += 32, out += stride) {
      if (count < kBatch && quick<1>(first, out, stride, range)) continue;
      const float4 c = cond_.group(first, -INFINITY);
      const float4 u = uncond_ ? uncond_.group(first, -INFINITY) : make_float4(0, 0, 0, 0);
      *out = make_float4(careful(c.x, u.x, range), careful(c.y, u.y, range),
                         careful(c.z, u.z, range), careful(c.w, u.w, range));
    }
    return range;
  }

 private:
  static DEVICE bool stand_in(const Line& line, int column, bool wanted) {
    const float logit = line[column];
    const bool suspect = wanted && logit < -kMaskGap;
    if (!__ballot_sync(kAllLanes, suspect)) return false;
    float peak = -INFINITY;
#pragma unroll 1
    for (int i = lane(); i < line.width; i += 32) peak = fmaxf(peak, line[i]);
    peak = __int_as_float(flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(peak)))));
    return suspect && peak - logit > kMaskGap;
  }

  // No fused multiply-add: every back end must round alike, or their ties would differ.
  DEVICE float mix(float c, float u) const { return __fadd_rn(u, __fmul_rn(scale_, c - u)); }

  DEVICE float careful(float c, float u, Range& range) const {
    const float z = scale_ == 1 ? c : mix(c, u);  // rounding in `mix` would part tied tokens
    const bool masked = (c <= lowest_of(cond_.dtype)) | (u <= lowest_of(uncond_.dtype));
    const bool sound = (c < INFINITY) & (u < INFINITY) & (masked | (fabsf(z) < INFINITY));
    if (!masked) range = {fminf(range.low, z), fmaxf(range.high, z)};
    if (!sound) range.high = INFINITY;
    return masked ? -INFINITY : z;
  }

  template <int kCount>
  DEVICE bool quick(int first, float4* out, int stride, Range& range) const {
    if (first + 32 * (kCount - 1) >= quick_groups_) return false;
    if (cond_.dtype == kBFloat16) return quick_as<kBFloat16, kCount>(first, out, stride, range);
    if (cond_.dtype == kFloat16) return quick_as<kFloat16, kCount>(first, out, stride, range);
    return quick_as<kFloat32, kCount>(first, out, stride, range);
  }

  // A pass over a row is bound by instruction issue. So this tests no column on its own: it
  // assumes that there is no mask and no fault, and returns false afterwards if there may be one.
  // The sum of the logits' squares shows either, and while it is finite, so is z.
  template <int kDtype, int kCount>
  DEVICE bool quick_as(int first, float4* out, int stride, Range& range) const {
    float4 z[kCount];
    float squares = 0;
    const auto read = [&](const Line& line, int i) {
      const float4 v = load_group<kDtype>(line.data + first * 4 * bytes_of(kDtype), 32 * i);
      squares = fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, fmaf(v.w, v.w, squares))));
      return v;
    };
    if (uncond_) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float4 c = read(cond_, i), u = read(uncond_, i);
        z[i] = make_float4(mix(c.x, u.x), mix(c.y, u.y), mix(c.z, u.z), mix(c.w, u.w));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) z[i] = read(cond_, i);
    }
    if (!(squares < lowest_of(kDtype) * lowest_of(kDtype))) return false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      out[i * stride] = z[i];
      range = {fminf(range.low, least(z[i])), fmaxf(range.high, greatest(z[i]))};
    }
    return true;
  }

  Line cond_, uncond_;
  float scale_;
  int quick_groups_;  // leading groups that `quick` can read
};

}  // namespace lantern
