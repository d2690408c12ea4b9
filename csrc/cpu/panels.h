// The layout of a packed weight, and the rounding to int16 that keeps every sum within int32.
//
// A line is 64 bytes: a 32-bit word for each of a panel's 16 outputs. A word holds one fp32 input,
// or two 16-bit ones. Only fp16 differs, because it widens from adjacent numbers: its line has the
// 16 first inputs, and then the 16 second ones.
//
// A panel's lines are dealt in turn to four streams, because a core reads four half again as fast
// as one. So a weight is [streams, panels, groups, line], where a group is one line from each
// stream. Zeros fill out the last group, and an even number of panels. The layout is the same for
// every instruction set, so a pickled model runs on any CPU.
#pragma once

#include <cmath>

#include "runtime/operation.h"

namespace lantern {

constexpr int kLine = 64;
constexpr int kPanel = 16;
constexpr int kStreams = 4;
constexpr int64_t kMaxInputs = 1 << 24;

// The inputs in a group.
template <class T>
constexpr int kGroup = kStreams * 4 / sizeof(T);

// Calls `body(T{})`, where T is the element type of a packed weight.
template <class Body>
void with_packed_type(Dtype dtype, const Body& body) {
  if (dtype == kInt16) return body(int16_t{});
  require(dtype <= kFloat16, "a packed weight is int16, fp32, bf16 or fp16");
  with_float_type(dtype, body);
}

// Whether `panels` and `scales` have the shapes of a packed weight [outputs,inputs].
inline bool is_packed(const Tensor& panels, const Tensor& scales, int64_t outputs, int64_t inputs) {
  if (panels.ndim != 4 || inputs > kMaxInputs) return false;
  const int64_t line = kLine / panels.item_size();
  const int64_t group = kStreams * line / kPanel;
  const int64_t shape[] = {kStreams, round_up(outputs, 2 * kPanel) / kPanel,
                           round_up(inputs, group) / group, line};
  int64_t stride = 1;
  for (int dim = 3; dim >= 0; stride *= shape[dim--]) {
    if (panels.size(dim) != shape[dim]) return false;
    if (shape[dim] > 1 && outputs && inputs && panels.stride(dim) != stride) return false;
  }
  if (panels.dtype != kInt16) return !scales;
  return scales.ndim == 1 && scales.dtype == kFloat32 && scales.size(0) == outputs &&
         (outputs < 2 || scales.stride(0) == 1);
}

// No input can overflow a sum of int16 products:
//
// 1. `quantize` multiplies a row of K numbers by at most (limit - sqrt(K) / 2 - 1) / norm. The norm
//    is summed in float64, where no square of an fp32 overflows or vanishes, so for K <= 2^24 it
//    errs by under 2^-28 of itself. The factor and each product are rounded to fp32, by 2^-24 each.
//    On a limit below 2^16, all that adds under 0.01, which the 1 covers.
// 2. Rounding to integers moves each entry by at most 1/2, and so the norm by at most sqrt(K) / 2.
//    The integers' norm is therefore below the limit.
// 3. By Cauchy-Schwarz, a sum over any of the inputs is at most 65,535 * 32,767 < 2^31 in size.
//    That covers every partial sum, in any order.
//
// A row with NaN or infinity has no norm. It becomes zeros with a scale of NaN, so its results are
// NaN.
constexpr double kWeightNorm = 65535;
constexpr double kActivationNorm = 32767;

// Rounds `row` to integers whose L2 norm is below `limit`, and returns what 1 then stands for. Both
// arrays have room for `count` rounded up to two vectors, and `row` has zeros there.
inline float quantize(const float* row, int64_t count, double limit, int16_t* out) {
  constexpr int kHalf = kLanes / 2;
  typedef float Narrow __attribute__((vector_size(4 * kHalf)));
  typedef double Wide __attribute__((vector_size(8 * kHalf)));
  const int64_t padded = round_up(count, 2 * kLanes);
  Wide squares[4] = {};
  Floats largest = {};
  for (int64_t i = 0; i < padded; i += 2 * kLanes) {
    for (int part = 0; part < 4; ++part) {
#if defined(LANTERN_AVX2)  // GCC would convert by halves
      const Wide x = _mm256_cvtps_pd(load_bits<Narrow>(row + i + part * kHalf));
#else
      const Wide x = __builtin_convertvector(load_bits<Narrow>(row + i + part * kHalf), Wide);
#endif
      squares[part] += x * x;
    }
    largest = max(max(abs(load(row + i)), abs(load(row + i + kLanes))), largest);
  }
  const Wide lanes = (squares[0] + squares[1]) + (squares[2] + squares[3]);
  double total = 0;
  for (int lane = 0; lane < kHalf; ++lane) total += lanes[lane];
  if (!(total > 0 && std::isfinite(total))) {
    std::fill_n(out, padded, 0);
    return total == 0 ? 0 : kNaN;
  }

  const double by_norm = (limit - std::sqrt(double(count)) / 2 - 1) / std::sqrt(total);
  const float factor = std::min({by_norm, 32767.0 / max_of(largest), 0x1p126});
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const auto rounded = [&](int64_t i) { return Words(load(row + i) * factor + 0x1.8p23f); };
  for (int64_t i = 0; i < padded; i += 2 * kLanes)
    store_shorts(out + i, rounded(i), rounded(i + kLanes));
  return 1 / factor;
}

}  // namespace lantern
