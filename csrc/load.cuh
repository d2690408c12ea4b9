// Reading tensors of any dtype and strides.
#pragma once

#include <cuda_fp16.h>

#include "block.cuh"
#include "params.h"

namespace lantern {

DEVICE int bytes_of(int dtype) {
  return dtype == kInt64 ? 8 : dtype == kBFloat16 || dtype == kFloat16 ? 2 : 4;
}

DEVICE const char* address(const View& view, int64_t i, int64_t j = 0, int64_t k = 0) {
  const int64_t offset = i * view.stride[0] + j * view.stride[1] + k * view.stride[2];
  return view.data + offset * bytes_of(view.dtype);
}

template <class T>
DEVICE T load(const char* at) {
  return __ldg(reinterpret_cast<const T*>(at));
}

DEVICE int64_t load_index(const char* at, int dtype) {
  return dtype == kInt32 ? load<int>(at) : load<long long>(at);
}

DEVICE float from_half(unsigned bits) { return __half2float(__ushort_as_half(bits & 0xffffu)); }

DEVICE float load_float(const char* at, int dtype) {
  if (dtype == kFloat32) return load<float>(at);
  const unsigned bits = load<unsigned short>(at);
  return dtype == kBFloat16 ? __uint_as_float(bits << 16) : from_half(bits);
}

DEVICE float setting(const View& view, int request) {
  if (!view.data) return view.number;
  const char* at = address(view, request);
  return view.dtype >= kInt32 ? load_index(at, view.dtype) : load_float(at, view.dtype);
}

// Asks for `bytes` to be brought into L2, so that the wait overlaps other work.
DEVICE void prefetch(const char* data, int64_t bytes) {
#ifdef __CUDA_ARCH__
  for (int64_t at = thread() * 128; at < bytes; at += kThreads * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
  }
#endif
}

// One row of floats, read singly or in groups of four columns.
class Line {
 public:
  Line() = default;

  DEVICE Line(const View& view, int request, int row, int first, int width)
      : data_(address(view, request, row, first)), dtype_(view.dtype), width_(width) {
    const int bytes = bytes_of(dtype_);
    step_ = view.stride[2] * bytes;
    const bool aligned = (reinterpret_cast<uintptr_t>(data_) & (4 * bytes - 1)) == 0;
    vectors_ = aligned && view.stride[2] == 1 ? width / 4 : 0;
  }

  DEVICE explicit operator bool() const { return data_ != nullptr; }

  DEVICE float operator[](int column) const { return load_float(data_ + column * step_, dtype_); }

  DEVICE float lowest() const {
    if (dtype_ == kFloat16) return -65504.0f;
    return dtype_ == kBFloat16 ? __uint_as_float(0xff7f0000u) : -FLT_MAX;
  }

  DEVICE void prefetch() const {
    if (step_ == bytes_of(dtype_)) lantern::prefetch(data_, width_ * step_);
  }

  // A group is fetched and unpacked in two steps, so that several loads can be in flight.
  DEVICE uint4 fetch(int group) const {
    if (group >= vectors_) return make_uint4(0, 0, 0, 0);
    if (dtype_ == kFloat32) return load<uint4>(data_ + 16 * group);
    const uint2 bits = load<uint2>(data_ + 8 * group);
    return make_uint4(bits.x, bits.y, 0, 0);
  }

  // Columns past the row's end are `fill`.
  DEVICE float4 unpack(uint4 bits, int group, float fill) const {
    if (group >= vectors_) return singly(data_, step_, dtype_, 4 * group, width_, fill);
    if (dtype_ == kFloat16) {
      return make_float4(from_half(bits.x), from_half(bits.x >> 16), from_half(bits.y),
                         from_half(bits.y >> 16));
    }
    if (dtype_ == kBFloat16) {
      bits = make_uint4(bits.x << 16, bits.x & 0xffff0000u, bits.y << 16, bits.y & 0xffff0000u);
    }
    return make_float4(__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                       __uint_as_float(bits.w));
  }

 private:
  // Out of line, to keep the unrolled loops small enough for the instruction cache.
  static __device__ __noinline__ float4 singly(const char* data, int64_t step, int dtype,
                                               int column, int width, float fill) {
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      v[i] = load_float(data + (column + i < width ? column + i : column) * step, dtype);
      if (column + i >= width) v[i] = fill;
    }
    return make_float4(v[0], v[1], v[2], v[3]);
  }

  const char* data_ = nullptr;
  int64_t step_ = 0;  // in bytes
  int dtype_ = kFloat32, width_ = 0;
  int vectors_ = 0;  // leading groups that one aligned load can fetch
};

}  // namespace lantern
