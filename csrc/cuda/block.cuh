// Reductions and scans over a block. Each costs one barrier, gives every thread the result, and
// adds in a fixed order, so results do not depend on the batch or the schedule.
#pragma once

#include <cuda_runtime.h>

#include <cfloat>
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

template <class T>
struct Scan {
  T before, total;  // the sum over lower threads, and over all
};

struct alignas(16) BlockStorage {
  // Calls alternate between two halves. The barrier of one call then protects the half that the
  // call before it read, and no second barrier is needed.
  unsigned words[2][2][kWarps];
};

class Block {
 public:
  DEVICE explicit Block(BlockStorage& storage) : storage_(storage) {}

  DEVICE float2 max(float a, float b) {
    return reduce(a, b, [](float x, float y) { return fmaxf(x, y); });
  }

  DEVICE float2 sum(float a, float b) {
    return reduce(a, b, [](float x, float y) { return x + y; });
  }

  // Each warp's sum of `value`, valid until the second call from now.
  DEVICE const float* warp_sums(float value) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    float* sums = next<float>();
    if (lane() == 0) sums[warp()] = value;
    __syncthreads();
    return sums;
  }

  DEVICE float sum(float value) {
    const float* sums = warp_sums(value);
    float total = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) total += sums[w];
    return total;
  }

  template <class T>
  DEVICE Scan<T> scan(T value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const T lower = __shfl_up_sync(kAllLanes, value, step);
      if (lane() >= step) value += lower;
    }
    T* sums = next<T>();
    if (lane() == 31) sums[warp()] = value;
    const T within = __shfl_up_sync(kAllLanes, value, 1);  // subtracting would cancel
    __syncthreads();
    T running = sums[lane() % kWarps];
#pragma unroll
    for (int step = 1; step < kWarps; step *= 2) {
      const T lower = __shfl_up_sync(kAllLanes, running, step);
      if (lane() >= step) running += lower;
    }
    const T earlier = __shfl_sync(kAllLanes, running, (warp() + 31) % 32);
    const T before = (warp() > 0 ? earlier : 0) + (lane() > 0 ? within : 0);
    return {before, __shfl_sync(kAllLanes, running, kWarps - 1)};
  }

 private:
  template <class T>
  DEVICE T* next() {
    half_ ^= 1;
    return reinterpret_cast<T*>(storage_.words[half_]);
  }

  template <class Op>
  DEVICE float2 reduce(float a, float b, Op op) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      a = op(a, __shfl_xor_sync(kAllLanes, a, step));
      b = op(b, __shfl_xor_sync(kAllLanes, b, step));
    }
    float2* partial = next<float2>();
    if (lane() == 0) partial[warp()] = make_float2(a, b);
    __syncthreads();
    float2 result = partial[0];
#pragma unroll
    for (int w = 1; w < kWarps; ++w) {
      result = make_float2(op(result.x, partial[w].x), op(result.y, partial[w].y));
    }
    return result;
  }

  BlockStorage& storage_;
  int half_ = 0;
};

}  // namespace lantern
