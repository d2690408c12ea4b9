// Classifier-free guidance: two rows of logits to z, with -inf at masked tokens.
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

struct Guide {
  Line cond, uncond;
  float scale;

  DEVICE float at(int column) const {
    Range unused;
    return careful(cond[column], uncond ? uncond[column] : 0.0f, unused);
  }

  // Writes z for groups first, first + 32, ... to out[0], out[stride], ...: `count` of them, at
  // most kBatch. Returns `range` widened by them.
  DEVICE Range fill(int first, int count, float4* out, int stride, Range range) const {
    const int last = first + 32 * (count - 1);
    const bool simple =
        !uncond || (uncond.dtype == cond.dtype && last < uncond.vectors && scale != 1);
    if (simple && last < cond.vectors) {
      const bool done = cond.dtype == kBFloat16 ? quick<kBFloat16>(first, count, out, stride, range)
                        : cond.dtype == kFloat16
                            ? quick<kFloat16>(first, count, out, stride, range)
                            : quick<kFloat32>(first, count, out, stride, range);
      if (done) return range;
    }
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const float4 c = cond.group(first + 32 * i, -INFINITY);
      const float4 u = uncond ? uncond.group(first + 32 * i, -INFINITY) : make_float4(0, 0, 0, 0);
      out[i * stride] = make_float4(careful(c.x, u.x, range), careful(c.y, u.y, range),
                                    careful(c.z, u.z, range), careful(c.w, u.w, range));
    }
    return range;
  }

 private:
  // No fused multiply-add: every back end must round alike, or their ties would differ.
  DEVICE float mix(float c, float u) const { return __fadd_rn(u, __fmul_rn(scale, c - u)); }

  DEVICE float careful(float c, float u, Range& range) const {
    const float z = scale == 1 ? c : mix(c, u);  // rounding in `mix` would part tied tokens
    const bool masked = (c <= lowest_of(cond.dtype)) | (u <= lowest_of(uncond.dtype));
    const bool sound = (c < INFINITY) & (u < INFINITY) & (masked | (fabsf(z) < INFINITY));
    if (!masked) range = {fminf(range.low, z), fmaxf(range.high, z)};
    if (!sound) range.high = INFINITY;
    return masked ? -INFINITY : z;
  }

  // A pass over a row is bound by instruction issue. So this tests no column on its own: it
  // assumes that there is no mask and no fault, and returns false afterwards if there may be one.
  template <int kDtype>
  DEVICE bool quick(int first, int count, float4* out, int stride, Range& range) const {
    float4 z[kBatch];
    float floor = INFINITY, sum = 0;
    const auto place = [&](int i) { return min(i, count - 1); };  // a short batch repeats its last
    if (uncond) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float4 c = load_group<kDtype>(cond.data, first + 32 * place(i));
        const float4 u = load_group<kDtype>(uncond.data, first + 32 * place(i));
        z[i] = make_float4(mix(c.x, u.x), mix(c.y, u.y), mix(c.z, u.z), mix(c.w, u.w));
        floor = fminf(floor, fminf(least(c), least(u)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        z[i] = load_group<kDtype>(cond.data, first + 32 * place(i));
        floor = fminf(floor, least(z[i]));
      }
    }
    Range wider = range;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      out[place(i) * stride] = z[i];
      wider = {fminf(wider.low, least(z[i])), fmaxf(wider.high, greatest(z[i]))};
      sum += (z[i].x + z[i].y) + (z[i].z + z[i].w);
    }
    const bool ordinary = floor > lowest_of(kDtype) && fabsf(sum) < INFINITY;
    if (ordinary) range = wider;
    return ordinary;
  }
};

}  // namespace lantern
