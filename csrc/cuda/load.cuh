// Reading tensors of any dtype and strides.
#pragma once

#include <cuda_fp16.h>

#include "block.cuh"
#include "../common/params.h"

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

// Asks for `bytes` to be brought into L2, so that the wait overlaps other work. This thread is
// number `rank` of the `threads` that ask.
DEVICE void prefetch(const char* data, int bytes, int rank, int threads) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
  for (int at = rank * 128; at < bytes; at += threads * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
  }
#endif
}

// Four consecutive floats in one aligned load.
template <int kDtype>
DEVICE float4 load_group(const char* row, unsigned group) {
  if (kDtype == kFloat32) return load<float4>(row + 16 * group);
  const uint2 bits = load<uint2>(row + 8 * group);
  if (kDtype == kFloat16) {
    return make_float4(from_half(bits.x), from_half(bits.x >> 16), from_half(bits.y),
                       from_half(bits.y >> 16));
  }
  return make_float4(__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000u),
                     __uint_as_float(bits.y << 16), __uint_as_float(bits.y & 0xffff0000u));
}

// Logits up to this are hard masks.
DEVICE float lowest_of(int dtype) { return dtype == kFloat16 ? kLowestHalf : kLowestBFloat16; }

// One row of floats, read singly or in groups of four columns. It may be empty.
struct Line {
  const char* data = nullptr;
  int64_t step = 0;  // in bytes
  int dtype = kFloat32, width = 0;
  int vectors = 0;  // leading groups that `load_group` can read

  Line() = default;

  DEVICE Line(const View& view, int request, int row, int first, int width)
      : data(address(view, request, row, first)), dtype(view.dtype), width(width) {
    step = view.stride[2] * bytes_of(dtype);
    const bool aligned = (reinterpret_cast<uintptr_t>(data) & (4 * bytes_of(dtype) - 1)) == 0;
    vectors = aligned && view.stride[2] == 1 ? width / 4 : 0;
  }

  DEVICE explicit operator bool() const { return data != nullptr; }

  DEVICE float operator[](int column) const { return load_float(data + column * step, dtype); }

  DEVICE void prefetch() const {
    if (step == bytes_of(dtype)) lantern::prefetch(data, width * step, thread(), kThreads);
  }

  // Columns past the row's end are `fill`.
  DEVICE float4 group(int index, float fill) const {
    if (dtype == kFloat32 && index < vectors) return load_group<kFloat32>(data, index);
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = (*this)[min(4 * index + i, width - 1)];
#pragma unroll
    for (int i = 1; i < 4; ++i) v[i] = 4 * index + i < width ? v[i] : fill;
    return make_float4(v[0], v[1], v[2], v[3]);
  }
};

}  // namespace lantern
