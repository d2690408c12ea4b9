// Reading and writing tensors of any dtype and strides.
#pragma once

#include "interface.h"
#include "vector.h"

namespace lantern {

// Calls `body(T{})`, where T is the element type of fp32, bf16 or fp16.
template <class Body>
decltype(auto) with_float_type(Dtype dtype, const Body& body) {
  if (dtype == kBFloat16) return body(BFloat16{});
  if (dtype == kFloat16) return body(Half{});
  return body(float{});
}

// The same for int32 and int64.
template <class Body>
decltype(auto) with_index_type(Dtype dtype, const Body& body) {
  if (dtype == kInt32) return body(int32_t{});
  return body(int64_t{});
}

// Copies between arrays that do not overlap, of which one is fp32. Steps are in elements.
template <class To, class From>
inline void convert(To* to, int64_t to_step, const From* from, int64_t from_step, int64_t count) {
  if (to_step == 1 && from_step == 1 && count >= kLanes) {
    const int64_t last = count - kLanes;  // the last vector may repeat some lanes
    for (int64_t i = 0; i < last; i += kLanes) store(to + i, load(from + i));
    return store(to + last, load(from + last));
  }
  for (int64_t i = 0; i < count; ++i)
    to[i * to_step] = from_float<To>(to_float(from[i * from_step]));
}

// Indices may stop short of the last dimension, and are not checked. A number takes any index.
struct Tensor : Strided {
  explicit operator bool() const { return given; }
  int64_t size(int dim) const { return sizes[dim < 0 ? dim + ndim : dim]; }
  int64_t stride(int dim) const { return strides[dim < 0 ? dim + ndim : dim]; }
  int item_size() const { return 0x21884224 >> (4 * dtype) & 15; }  // a hex digit for each Dtype

  Tensor operator[](int64_t index) const {
    if (ndim == 0) return *this;
    return {{address(index), sizes + 1, strides + 1, ndim - 1, dtype, given}};
  }

  template <class... Index>
  char* address(Index... index) const {
    [[maybe_unused]] const int64_t* step = strides;
    int64_t offset = 0;
    ((offset += index * *step++), ...);
    return data + offset * item_size();
  }

  // T must be the dtype's own type.
  template <class T, class... Index>
  T* pointer(Index... index) const {
    return reinterpret_cast<T*>(address(index...));
  }

  // For an integer or bool dtype.
  template <class... Index>
  int64_t integer(Index... index) const {
    if (dtype == kInt64) return *pointer<int64_t>(index...);
    return dtype == kInt32 ? *pointer<int32_t>(index...) : *pointer<uint8_t>(index...);
  }

  template <class... Index>
  void set_integer(int64_t value, Index... index) const {
    if (dtype == kInt64) *pointer<int64_t>(index...) = value;
    if (dtype == kInt32) *pointer<int32_t>(index...) = value;
    if (dtype == kBool) *pointer<uint8_t>(index...) = value != 0;
  }

  // For any dtype.
  template <class... Index>
  float real(Index... index) const {
    if (dtype == kFloat64) return *pointer<double>(index...);
    if (dtype > kFloat16) return integer(index...);
    const char* at = address(index...);
    return with_float_type(
        dtype, [&](auto type) { return to_float(*reinterpret_cast<const decltype(type)*>(at)); });
  }

  // For fp32, bf16 and fp16, as are `read` and `write`.
  template <class... Index>
  void set_real(float value, Index... index) const {
    char* at = address(index...);
    with_float_type(dtype, [&](auto type) {
      *reinterpret_cast<decltype(type)*>(at) = from_float<decltype(type)>(value);
    });
  }

  // Copies `count` elements of a one-dimensional tensor, from element `first`, to `out`.
  void read(float* out, int64_t count, int64_t first = 0) const {
    with_float_type(dtype, [&](auto type) {
      convert(out, 1, pointer<decltype(type)>(first), strides[0], count);
    });
  }

  void write(const float* in, int64_t count, int64_t first = 0) const {
    with_float_type(dtype, [&](auto type) {
      convert(pointer<decltype(type)>(first), strides[0], in, 1, count);
    });
  }
};

}  // namespace lantern
