// As much of CUDA as csrc/ uses, so that a host compiler can build and run the real kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

using std::max;
using std::min;

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
extern dim3 threadIdx, blockIdx;

namespace host {

constexpr int kSharedBytes = 99 * 1024;  // sm_86 and sm_89, the least among supported GPUs

[[noreturn]] void fail(const char* why);
void run(unsigned blocks, unsigned threads, size_t shared_bytes, std::function<void()> kernel);
bool block_barrier(bool vote);  // whether any thread voted

constexpr size_t kMostExchanged = 48;  // bytes a lane
const void* exchange_bytes(const void* value, size_t bytes);

// Every lane's value, once the whole warp has come.
template <class T>
const T* exchange(T value) {
  static_assert(sizeof(T) <= kMostExchanged);
  return static_cast<const T*>(exchange_bytes(&value, sizeof value));
}

// The `bytes` at `offset`, which must be aligned to their number, and lie in the launch's shared memory.
void* shared_at(unsigned offset, size_t bytes);

// A copy fills `to` with NaN at once, and with its data, or zeros for null, only when awaited.
void start_copy(void* to, const void* from, size_t bytes);
void commit_copies();
void await_copies(int pending_groups);

template <class To, class From>
To bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

template <class T, class Op>
T update(T* at, Op op) {
  const T old = *at;
  *at = op(old);
  return old;
}

}  // namespace host

inline void __syncthreads() { host::block_barrier(false); }
inline int __syncthreads_or(int vote) { return host::block_barrier(vote); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  return host::exchange(value)[threadIdx.x % 32 / width * width + lane % width];
}

template <class T>
T __shfl_xor_sync(unsigned all, T value, int mask) {
  return __shfl_sync(all, value, threadIdx.x % 32 ^ mask);
}

template <class T>
T __shfl_up_sync(unsigned all, T value, unsigned by) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(all, value, lane < by ? lane : lane - by);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* lanes = host::exchange<unsigned>(vote);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= lanes[lane] << lane;
  return result;
}

inline bool __any_sync(unsigned all, bool vote) { return __ballot_sync(all, vote); }

template <class Op>
unsigned reduce_lanes(unsigned value, Op op) {
  const unsigned* lanes = host::exchange(value);
  return std::accumulate(lanes + 1, lanes + 32, lanes[0], op);
}
inline unsigned __reduce_add_sync(unsigned, unsigned x) { return reduce_lanes(x, std::plus<>()); }
inline int __reduce_min_sync(unsigned, int x) {
  return reduce_lanes(x, [](int a, int b) { return min(a, b); });
}
inline int __reduce_max_sync(unsigned, int x) {
  return reduce_lanes(x, [](int a, int b) { return max(a, b); });
}

template <class T>
T __ldg(const T* at) {
  if (reinterpret_cast<uintptr_t>(at) % sizeof(T)) host::fail("a misaligned load");
  return *at;
}
template <class T> T __ldcg(const T* at) { return __ldg(at); }

template <class T> T atomicAdd(T* at, T x) { return host::update(at, [=](T v) { return v + x; }); }
template <class T> T atomicOr(T* at, T x) { return host::update(at, [=](T v) { return v | x; }); }
template <class T> T atomicAnd(T* at, T x) { return host::update(at, [=](T v) { return v & x; }); }
template <class T> T atomicExch(T* at, T x) { return host::update(at, [=](T) { return x; }); }
template <class T>
T atomicCAS(T* at, T expected, T x) {
  return host::update(at, [=](T v) { return v == expected ? x : v; });
}

inline float __uint_as_float(unsigned x) { return host::bits<float>(x); }
inline float __int_as_float(int x) { return host::bits<float>(x); }
inline int __float_as_int(float x) { return host::bits<int>(x); }
inline unsigned __float_as_uint(float x) { return host::bits<unsigned>(x); }
inline unsigned __float2uint_rn(float x) { return static_cast<unsigned>(std::nearbyint(x)); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline void __syncwarp() { host::exchange(0); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) >> by % 32;
}
inline int __ffs(unsigned x) { return __builtin_ffs(x); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {};
using cudaStream_t = void*;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) {
  return *value = host::kSharedBytes, cudaSuccess;
}
template <class K> cudaError_t cudaFuncSetAttribute(K, int, int) { return cudaSuccess; }
template <class K> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, K) { return cudaSuccess; }

template <class Params>
cudaError_t cudaLaunchKernel(void (*kernel)(Params), dim3 grid, dim3 block, void** arguments,
                             size_t bytes, cudaStream_t) {
  if (bytes > host::kSharedBytes || grid.x == 0) return cudaErrorInvalidConfiguration;
  host::run(grid.x, block.x, bytes, [=] { kernel(*static_cast<Params*>(arguments[0])); });
  return cudaSuccess;
}
