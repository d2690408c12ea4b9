// From a row of logits to the tokens that top-k and top-p keep, and their weights. A "column" is a
// token less `lo`.
#pragma once

#include "select.h"
#include "urn.h"

namespace lantern {

// One request's settings. A greedy request has temperature 1 and no filters.
struct Filters {
  float cfg_scale, temperature, top_p;
  int top_k;  // 0 is off
  bool greedy, valid;
};

// The fields of lantern_kernels.core.arguments.Target.
struct Target {
  Target(const Named& a)
      : logits(a.get("logits")),
        uncond(a.get("uncond")),
        cfg_scale(a.get("cfg_scale")),
        temperature(a.get("temperature")),
        top_k(a.get("top_k")),
        top_p(a.get("top_p")),
        lo(a.integer("lo")),
        width(a.integer("hi") - lo) {}

  Filters filters(int64_t request) const {
    const float scale = cfg_scale.real(request), heat = temperature.real(request);
    const float k = top_k.real(request), p = top_p.real(request);
    const bool valid = (uncond ? __builtin_isfinite(scale) : scale == 1) && heat >= 0 &&
                       heat < kInfinity && k >= -1 && p > 0 && p <= 1;
    if (heat == 0) return {scale, 1, 1, 0, true, valid};
    return {scale, heat, p, k >= 1 && k < width ? int(k) : 0, false, valid};
  }

  Tensor logits, uncond;                        // [B,R,V]
  Tensor cfg_scale, temperature, top_k, top_p;  // [B]
  int lo, width;
};

// One thread's workspace, for one row after another: `guide`, then `filter`, then `weigh`.
class Row : public Survivors {
 public:
  explicit Row(int width) : Survivors(width), z(width), urn(width) {}

  // Fills `z` and `peak`, with every column a survivor. False if the row is BAD_LOGITS.
  bool guide(const Target& target, int64_t request, int64_t row, const Filters& filters) {
    return guide(target.logits[request][row], target.uncond[request][row], target.lo,
                 filters.cfg_scale);
  }

  // The same for one-dimensional tensors. `uncond` may be None.
  bool guide(const Tensor& cond, const Tensor& uncond, int lo, float scale) {
    reset(z);
    cond_ = cond;
    uncond_ = uncond;
    lo_ = lo;
    const float masks[] = {lowest(cond.dtype), lowest(uncond.dtype)};
    if (cond.stride(0) == 1 && (!uncond || (uncond.stride(0) == 1 && uncond.dtype == cond.dtype))) {
      return with_float_type(cond.dtype, [&](auto type) {
        using T = decltype(type);
        return guide(cond.pointer<T>(lo), uncond ? uncond.pointer<T>(lo) : nullptr, masks, scale);
      });
    }
    cond.read(z, width, lo);
    if (uncond) uncond.read(urn.weights(), width, lo);
    return guide(z.data(), uncond ? urn.weights() : nullptr, masks, scale);
  }

  // Narrows the survivors by top-k, and then by top-p.
  void filter(const Filters& filters) {
    if (filters.top_k) keep_top(filters.top_k);
    if (filters.top_p < 1) {
      weigh(filters.temperature);
      keep_within(urn.weights(), filters.top_p * urn.total());
    }
  }

  // Fills `urn` with the survivors' weights, of which the greatest is 1.
  void weigh(float temperature) {
    const auto shifted = [from = values, top = peak](int i) { return load(from + i) - top; };
    if (temperature == 1) return urn.fill(count, [=](int i) { return exp(shifted(i)); });
    urn.fill(count, [=](int i) { return exp(shifted(i) / temperature); });
  }

  // The lowest column at the peak.
  int argmax() const {
    for (int i = 0;; i += kLanes)
      if (const unsigned bits = bits_of(load(z + i) == peak)) return i + __builtin_ctz(bits);
  }

  // Whether a column may not pool: see lantern_kernels/reference/masks.py.
  bool masked(int column) const {
    if (peak - z[column] > kMaskGap) return true;
    return uncond_ && (stand_in(cond_, column) || stand_in(uncond_, column));
  }

  Buffer<float> z;  // the guided logits, with -inf at hard masks
  float peak = 0;
  Urn urn;

 private:
  static float lowest(Dtype dtype) { return dtype == kFloat16 ? kLowestHalf : kLowestBFloat16; }

  bool stand_in(const Tensor& logits, int column) const {
    const float logit = logits.real(lo_ + column);
    if (logit >= -kMaskGap) return false;
    for (int i = 0; i < width; ++i)
      if (logits.real(lo_ + i) - logit > kMaskGap) return true;
    return false;
  }

  template <class T>
  bool guide(const T* cond, const T* uncond, const float* masks, float scale) {
    const Floats cond_mask = splat(masks[0]), uncond_mask = splat(masks[1]);
    const Floats masked_out = splat(-kInfinity);
    if (!uncond) {
      return sweep([=](int i, int lanes, Ints& sound) {
        const Floats c = load_some(cond + i, lanes, -kInfinity);
        sound &= c < kInfinity;
        return c <= cond_mask ? masked_out : c;
      });
    }
    // Most rows have no mask and no fault, and a shorter pass shows that. It overwrites `z`.
    if (expect_plain_ && scale != 1 && static_cast<const void*>(cond) != z.data()) {
      const Floats mask = max(cond_mask, uncond_mask);
      expect_plain_ = sweep([=](int i, int lanes, Ints& plain) {
        const Floats c = load_some(cond + i, lanes), u = load_some(uncond + i, lanes);
        const Floats guided = u + scale * (c - u);
        plain &= min(c, u) + (guided - guided) > mask;  // NaN, unless `guided` is finite
        return lanes == kLanes ? guided : lane_ids() < lanes ? guided : masked_out;
      });
      if (expect_plain_) return true;
    }
    return sweep([=](int i, int lanes, Ints& sound) {
      const Floats c = load_some(cond + i, lanes, -kInfinity), u = load_some(uncond + i, lanes);
      // At a scale of 1, rounding in the general formula would part tokens that are tied.
      const Floats guided = scale == 1 ? c : u + scale * (c - u);
      const Ints masked = (c <= cond_mask) | (u <= uncond_mask);
      sound &= (c < kInfinity) & (u < kInfinity) & (masked | (abs(guided) < kInfinity));
      return masked ? masked_out : guided;
    });
  }

  template <class Guided>
  bool sweep(Guided guided) {
    float* const out = z;
    const int end = width;
    Ints sound = ~Ints{};
    Floats top = splat(-kInfinity);
    int i = 0;
    for (; i + kLanes <= end; i += kLanes) {
      const Floats x = guided(i, kLanes, sound);
      store(out + i, x), top = max(x, top);
    }
    const Floats tail = guided(i, end - i, sound);
    store(out + i, tail);
    peak = max_of(max(tail, top));
    return !bits_of(~sound) && peak > -kInfinity;
  }

  Tensor cond_ = {}, uncond_ = {};  // of the row that was last guided
  int lo_ = 0;
  bool expect_plain_ = true;
};

}  // namespace lantern
