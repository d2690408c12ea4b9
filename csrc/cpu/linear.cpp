// x @ weight.T for few rows, where the time goes in reading the weights once.
//
// Weights are read as torch stores them, so there is no packed copy to hold or to keep fresh. Each
// output is a dot product along the lanes, in fp32, in an order that depends only on the width:
// a row's result is the same whatever rows come with it, and on any number of threads.
#include "runtime/operation.h"

namespace lantern {
namespace {

struct Linear : Named {
  Tensor x = get("x");            // [...,K], contiguous
  Tensor weight = get("weight");  // [N,K], with contiguous rows
  Tensor bias = get("bias");      // [N] or None
  Tensor out = get("out");        // [...,N], contiguous
};

constexpr int kRows = 4;            // a tile, whose sums stay in registers
constexpr int kStep = 2 * kLanes;   // inputs a turn of the inner loop: one load of bf16 weights
constexpr int kPanel = 32;          // columns whose weights stay in the cache while the tiles pass
constexpr int kBlock = 64 * kRows;  // rows a pass over the weights
constexpr int kLine = 64;           // bytes

// A tile's columns. It takes eight sums to hide the latency of `fma`, and there are 16 or 32
// registers.
#if defined(LANTERN_AVX512) || defined(LANTERN_NEON)
constexpr int tile_columns(int) { return 4; }
#else
constexpr int tile_columns(int rows) { return rows > 2 ? 2 : 4; }
#endif

// Without this, x86 compilers load a vector again for each product that it is in.
inline Floats in_register(Floats x) {
#if defined(LANTERN_AVX2) || defined(LANTERN_AVX512)
  asm("" : "+v"(x));
#endif
  return x;
}

// One of a step's two vectors. bf16 widens most cheaply into its even and its odd elements.
template <class T>
inline Floats load_half(const T* step, int half) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words pairs = load_bits<Words>(step);
    return Floats(half ? pairs & 0xffff0000 : pairs << 16);
  } else {
    return load(step + half * kLanes);
  }
}

typedef float Quad __attribute__((vector_size(16)));

inline Quad fold(Floats x) {
  Quad parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

// The totals of four vectors.
inline void store_totals(float* to, const Floats* x) {
  const Quad a = fold(x[0]), b = fold(x[1]), c = fold(x[2]), d = fold(x[3]);
  const Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  const Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
  const Quad totals = Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
  std::memcpy(to, &totals, sizeof totals);
}

// The weights of up to kPanel columns, a whole number of steps wide.
template <class T>
struct Panel {
  const T* weights;
  int64_t columns, width, stride;
  int tiles;       // that will pass
  uintptr_t next;  // the next panel, fetched evenly during this one to overlap the arithmetic

  // `x` is [steps,2,rows] vectors, and `out` [rows,kPanel].
  template <int rows>
  [[gnu::noinline]] void multiply_tile(const Floats* x, float* out) {
    constexpr int wide = tile_columns(rows), bytes = wide * kStep * sizeof(T);
    constexpr int lines = (bytes + kLine - 1) / kLine;
    const int64_t pace = (bytes / lines + tiles - 1) / tiles, end = width;
    uintptr_t ahead = next;
    Floats all[rows * kPanel];
    for (int first = 0; first < kPanel; first += wide) {
      const T* w[wide];  // the last column stands in for those past the end
      for (int c = 0; c < wide; ++c)
        w[c] = weights + std::min<int64_t>(first + c, columns - 1) * stride;
      Floats sums[rows * wide];
#pragma GCC unroll 16
      for (Floats& sum : sums) sum = Floats{};
      const Floats* inputs = x;
      for (int64_t k = 0; k < end; k += kStep) {
        for (int line = 0; line < lines; ++line, ahead += pace)
          __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          Floats column[wide];
#pragma GCC unroll 4
          for (int c = 0; c < wide; ++c) column[c] = in_register(load_half(w[c] + k, half));
#pragma GCC unroll 4
          for (int r = 0; r < rows; ++r) {
            const Floats row = in_register(*inputs++);
#pragma GCC unroll 4
            for (int c = 0; c < wide; ++c)
              sums[r * wide + c] = fma(row, column[c], sums[r * wide + c]);
          }
          asm("" : "+r"(k));  // load bf16 pairs again: there are no registers to keep them in
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < rows * wide; ++i) all[i / wide * kPanel + first + i % wide] = sums[i];
    }
    for (int i = 0; i < rows * kPanel; i += 4) store_totals(out + i, all + i);
    next = ahead;
  }

  template <int most = kRows>
  void multiply(int rows, const Floats* x, float* out) {
    if (rows == most) return multiply_tile<most>(x, out);
    if constexpr (most > 1) multiply<most - 1>(rows, x, out);
  }
};

// Copies `rows` of `width`, with zeros up to a whole number of steps.
template <class T>
const T* pad(const T* from, int64_t rows, int64_t width, int64_t stride, T* to) {
  const int64_t padded = round_up(width, kStep);
  for (int64_t r = 0; r < rows; ++r)
    std::fill_n(std::copy_n(from + r * stride, width, to + r * padded), padded - width, T{});
  return to;
}

// Lays out a tile's `rows` as [steps,2,rows] vectors of fp32, in `load_half`'s order.
template <class T>
void interleave(const T* x, int rows, int64_t width, Floats* to) {
  for (int64_t k = 0; k < width; k += kStep, to += 2 * rows) {
    for (int r = 0; r < rows; ++r) {
      T end[kStep];
      const T* step = x + r * width + k;
      if (k + kStep > width) step = pad(step, 1, width - k, 0, end);
      to[r] = load_half(step, 0), to[rows + r] = load_half(step, 1);
    }
  }
}

template <class T>
void multiply_block(const Linear& a, const T* x, int rows, T* out) {
  const int64_t columns = a.weight.size(0), width = a.weight.size(1), stride = a.weight.stride(0);
  const int64_t padded = round_up(width, kStep), vectors = padded / kLanes;
  const int tiles = (rows + kRows - 1) / kRows;
  const auto height = [&](int row) { return std::min(kRows, rows - row); };

  const Buffer<Floats> inputs(rows * vectors);
  parallel_for(tiles, width, [&](int64_t begin, int64_t end) {
    for (int row = begin * kRows; row < end * kRows; row += kRows)
      interleave(x + row * width, height(row), width, inputs + row * vectors);
  });

  const int64_t panels = round_up(columns, kPanel) / kPanel;
  parallel_for(panels, kPanel * width * tiles / 4, [&](int64_t begin, int64_t end) {
    const Buffer<T> copy(padded == width ? 0 : kPanel * padded);
    for (int64_t first = begin * kPanel; first < end * kPanel; first += kPanel) {
      const T* weights = a.weight.pointer<T>(first);
      const int64_t count = std::min<int64_t>(kPanel, columns - first);
      const uintptr_t next = reinterpret_cast<uintptr_t>(weights) + kPanel * stride * sizeof(T);
      Panel<T> panel{weights, count, padded, stride, tiles, next};
      if (padded != width)
        panel.weights = pad(weights, count, width, stride, copy.data()), panel.stride = padded;

      float bias[kPanel] = {}, sums[kRows * kPanel];
      if (a.bias) a.bias.read(bias, count, first);
      for (int row = 0; row < rows; row += kRows) {
        panel.multiply(height(row), inputs + row * vectors, sums);
        for (int r = 0; r < height(row); ++r) {
          T* to = out + (row + r) * columns + first;
          for (int c = 0; c < count; c += kLanes)
            store_some(to + c, load(sums + r * kPanel + c) + load(bias + c), count - c);
        }
      }
    }
  });
}

void linear(const Linear& a) {
  const int64_t columns = a.weight.size(0), width = a.weight.size(1);
  int64_t rows = 1;
  for (int dim = 0; dim < a.x.ndim - 1; ++dim) rows *= a.x.size(dim);
  with_float_type(a.x.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < rows; row += kBlock) {
      multiply_block(a, a.x.pointer<T>() + row * width, std::min<int64_t>(kBlock, rows - row),
                     a.out.pointer<T>() + row * columns);
    }
  });
}

LANTERN_OPERATION(linear);

}  // namespace
}  // namespace lantern
