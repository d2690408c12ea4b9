// Reductions and scans over a block. Each costs one barrier, gives every thread the result, and
// adds in a fixed order, so results do not depend on the batch or the schedule.
#pragma once

#include <cuda_runtime.h>

#include <cfloat>
#include <climits>
#include <cmath>

#define DEVICE __device__ __forceinline__

namespace lantern {

// Half of the largest block: a sibling costs two reductions, and their cost grows with the warps.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr unsigned kAllLanes = 0xffffffffu;

extern __shared__ float4 shared_memory[];

DEVICE int thread() { return threadIdx.x; }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

struct Scan {
  float before, total;  // the sum over lower threads, and over all
};

// The sum over this lane and the lower ones, right in the first kLanes.
template <int kLanes = 32, class T>
DEVICE T running_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, step);
    if (lane() >= step) value += lower;
  }
  return value;
}

// Between a float's bits and an int in the floats' order, either way. A warp reduces ints in one
// instruction, and floats in ten.
DEVICE int flip(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

struct alignas(16) BlockStorage {
  // Calls alternate between two halves. The barrier of one call then protects the half that the
  // call before it read, and no second barrier is needed.
  unsigned words[2][2][kWarps];
};

class Block {
 public:
  DEVICE explicit Block(BlockStorage& storage) : storage_(storage) {}

  // Every warp's `value`, as its last lane has it. Valid until the second call from now.
  template <class T>
  DEVICE const T* share(T value) {
    half_ ^= 1;
    T* values = reinterpret_cast<T*>(storage_.words[half_]);
    if (lane() == 31) values[warp()] = value;
    __syncthreads();
    return values;
  }

  DEVICE int min(int value) { return warp_min(share(warp_min(value))[lane() % kWarps]); }
  DEVICE int max(int value) { return warp_max(share(warp_max(value))[lane() % kWarps]); }

  // Neither may be NaN.
  DEVICE float2 max(float a, float b) {
    const int2 mine = {warp_max(flip(__float_as_int(a))), warp_max(flip(__float_as_int(b)))};
    const int2 theirs = share(mine)[lane() % kWarps];
    return {__int_as_float(flip(warp_max(theirs.x))), __int_as_float(flip(warp_max(theirs.y)))};
  }

  DEVICE const float* warp_sums(float value) { return share(lane_sum<32>(value)); }
  DEVICE float sum(float value) { return add_up(warp_sums(value)); }

  DEVICE Scan scan(float value) {
    value = running_sum(value);
    const float within = __shfl_up_sync(kAllLanes, value, 1);  // subtracting would cancel
    const float* sums = share(value);
    const int other = lane() % kWarps;
    const float earlier = lane_sum<kWarps>(other < warp() ? sums[other] : 0);
    return {earlier + (lane() > 0 ? within : 0), add_up(sums)};
  }

 private:
  static DEVICE int warp_min(int value) { return __reduce_min_sync(kAllLanes, value); }
  static DEVICE int warp_max(int value) { return __reduce_max_sync(kAllLanes, value); }

  template <int kLanes>
  static DEVICE float lane_sum(float value) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2)
      value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }

  static DEVICE float add_up(const float* sums) {
    float total = sums[0];
#pragma unroll
    for (int w = 1; w < kWarps; ++w) total += sums[w];
    return total;
  }

  BlockStorage& storage_;
  int half_ = 0;
};

}  // namespace lantern
