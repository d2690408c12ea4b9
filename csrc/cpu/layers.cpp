// Norms and activations. Every tensor is contiguous, and all have one dtype.
#include <cmath>

#include "runtime/operation.h"

namespace lantern {
namespace {

// Calls `body(T{}, row)` for each row of `x` [...,width].
template <class Body>
void for_each_row(const Tensor& x, const Body& body) {
  int64_t rows = 1;
  for (int dim = 0; dim < x.ndim - 1; ++dim) rows *= x.size(dim);
  with_float_type(x.dtype, [&](auto type) {
    parallel_for(rows, x.size(-1), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(type, row);
    });
  });
}

struct AddNorm : Named {
  Tensor x = get("x");  // [...,width]
  Tensor normed = get("normed");
  Tensor change = get("change");  // or None, and then so is `total`
  Tensor total = get("total");
  Tensor weight = get("weight");  // [width]
  float eps = real("eps");
};

void add_norm(const AddNorm& a) {
  const int64_t width = a.x.size(-1);
  for_each_row(a.x, [&](auto type, int64_t row) {
    using T = decltype(type);
    const T* x = a.x.pointer<T>() + row * width;
    if (a.change) {  // the norm reads the sum as rounded, as the next layer will
      const T* change = a.change.pointer<T>() + row * width;
      T* total = a.total.pointer<T>() + row * width;
      for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
        store_some(total + i, load_some(x + i, left) + load_some(change + i, left), left);
      x = total;
    }
    Floats squares = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats value = load_some(x + i, width - i);
      squares = fma(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / width + a.eps);
    const T* weight = a.weight.pointer<T>();
    T* normed = a.normed.pointer<T>() + row * width;
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
      store_some(normed + i, load_some(x + i, left) * scale * load_some(weight + i, left), left);
  });
}

struct SwiGlu : Named {
  Tensor x = get("x");      // [...,2*inner]
  Tensor out = get("out");  // [...,inner]
};

void swiglu(const SwiGlu& a) {
  const int64_t inner = a.out.size(-1);
  for_each_row(a.x, [&](auto type, int64_t row) {
    using T = decltype(type);
    const T* x = a.x.pointer<T>() + 2 * row * inner;
    T* out = a.out.pointer<T>() + row * inner;
    for (int64_t i = 0, left = inner; left > 0; i += kLanes, left -= kLanes) {
      const Floats gate = load_some(x + i, left);
      const Floats up = load_some(x + inner + i, left);
      store_some(out + i, gate / (1.0f + exp(-gate)) * up, left);
    }
  });
}

struct Gelu : Named {
  Tensor x = get("x");      // [...,width]
  Tensor out = get("out");  // the same
  bool tanh = integer("tanh");
};

// PyTorch's own takes another formula at the end of each thread's share, so its bits follow the
// batch.
void gelu(const Gelu& a) {
  const int64_t width = a.x.size(-1);
  for_each_row(a.x, [&](auto type, int64_t row) {
    using T = decltype(type);
    for (int64_t i = row * width; i < (row + 1) * width; ++i) {
      const float x = to_float(a.x.pointer<T>()[i]);
      const float step =
          a.tanh ? std::tanh(0.79788456f * (x + 0.044715f * x * x * x)) : std::erf(0.70710678f * x);
      a.out.pointer<T>()[i] = from_float<T>(0.5f * x * (1 + step));
    }
  });
}

LANTERN_OPERATION(add_norm);
LANTERN_OPERATION(gelu);
LANTERN_OPERATION(swiglu);

}  // namespace
}  // namespace lantern
