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

// A tile's sums, one vector of each of its rows and one of weights fill the registers.
#if defined(LANTERN_AVX512) || defined(LANTERN_NEON)
constexpr int kRows = 6;
#else
constexpr int kRows = 3;
#endif
constexpr int kColumns = 4;
constexpr int kStep = 2 * kLanes;   // inputs a turn of the inner loop: one load of bf16 weights
constexpr int kPanel = 16;          // columns that stay in the cache while all the rows pass
constexpr int kBlock = 64 * kRows;  // rows a pass over the weights
constexpr int kLine = 64;

typedef float Quad __attribute__((vector_size(16)));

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

// The end of a row as a whole step, with zeros after it.
template <class T>
struct Padded {
  T values[kStep] = {};
  void fill(const T* from, int64_t count) { std::memcpy(values, from, count * sizeof(T)); }
};

inline Quad fold(Floats x) {
  Quad parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

// The total of each of four vectors.
inline Quad totals(const Floats (&sums)[kColumns]) {
  const Quad a = fold(sums[0]), b = fold(sums[1]), c = fold(sums[2]), d = fold(sums[3]);
  const Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  const Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
  return Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
}

// Fetches the next panel evenly during this one, so that memory and arithmetic overlap.
struct Prefetch {
  uintptr_t address;
  int64_t pace;  // bytes a call
  void next() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += pace;
  }
};

template <class T>
constexpr int kLinesAStep = (kColumns * kStep * sizeof(T) + kLine - 1) / kLine;

// `x` is [2,rows] vectors.
template <int rows, class T>
[[gnu::always_inline]] inline void add_step(Floats (&sums)[rows][kColumns], const Floats* x,
                                            const T* const (&weights)[kColumns], int64_t k) {
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
      const Floats w = load_half(weights[c] + k, half);
#pragma GCC unroll 6
      for (int r = 0; r < rows; ++r) sums[r][c] = fma(x[half * rows + r], w, sums[r][c]);
    }
    asm("" ::: "memory");  // load the weights again: there is no register to keep them in
  }
}

template <class T>
struct Panel {
  const T* weights;
  int64_t stride, columns, width;
  Prefetch prefetch;

  // `x` is [steps,2,rows] vectors, and `out` [rows,kPanel].
  template <int rows>
  void multiply(const Floats* x, float* out) {
    const int64_t whole = width / kStep * kStep;
    Prefetch ahead = prefetch;
    for (int64_t first = 0; first < columns; first += kColumns) {
      const T* w[kColumns];  // the last column stands in for those past the end
      for (int c = 0; c < kColumns; ++c) w[c] = weights + std::min(first + c, columns - 1) * stride;
      Floats sums[rows][kColumns] = {};
      const Floats* inputs = x;
      for (int64_t k = 0; k < whole; k += kStep, inputs += 2 * rows) {
        for (int line = 0; line < kLinesAStep<T>; ++line) ahead.next();
        add_step(sums, inputs, w, k);
      }
      if (whole < width) {
        Padded<T> ends[kColumns];
        for (int c = 0; c < kColumns; ++c) ends[c].fill(w[c] + whole, width - whole);
        add_step(sums, inputs, {ends[0].values, ends[1].values, ends[2].values, ends[3].values}, 0);
      }
#pragma GCC unroll 6
      for (int r = 0; r < rows; ++r) {
        const Quad four = totals(sums[r]);
        std::memcpy(out + r * kPanel + first, &four, sizeof four);
      }
    }
    prefetch = ahead;
  }

  template <int most = kRows>
  void multiply(int rows, const Floats* x, float* out) {
    if (rows == most) return multiply<most>(x, out);
    if constexpr (most > 1) multiply<most - 1>(rows, x, out);
  }
};

// Lays out `rows` of x as [steps,2,rows] vectors of fp32, in `load_half`'s order.
template <class T>
void interleave(const T* x, int rows, int64_t width, Floats* to) {
  for (int64_t k = 0; k < width; k += kStep, to += 2 * rows) {
    for (int r = 0; r < rows; ++r) {
      const T* step = x + r * width + k;
      Padded<T> end;
      if (k + kStep > width) end.fill(step, width - k), step = end.values;
      to[r] = load_half(step, 0), to[rows + r] = load_half(step, 1);
    }
  }
}

template <class T>
void multiply_block(const Linear& a, const T* x, int rows, T* out) {
  const int64_t columns = a.weight.size(0), width = a.weight.size(1), stride = a.weight.stride(0);
  const int64_t vectors = round_up(width, kStep) / kLanes;  // a row
  const int tiles = (rows + kRows - 1) / kRows;
  int first_row[kBlock / kRows + 1];  // even shares: a tile of one row would wait on its sums
  for (int tile = 0; tile <= tiles; ++tile) first_row[tile] = rows * tile / tiles;

  const Buffer<Floats> inputs(rows * vectors);
  parallel_for(tiles, kRows * width / 4, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int row = first_row[tile];
      interleave(x + row * width, first_row[tile + 1] - row, width, inputs + row * vectors);
    }
  });

  const int64_t fetches = int64_t{tiles} * kLinesAStep<T>;
  const int64_t pace = (kColumns * kStep * sizeof(T) + fetches - 1) / fetches;
  const int64_t panels = round_up(columns, kPanel) / kPanel;
  parallel_for(panels, kPanel * width * tiles / 4, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kPanel; first < end * kPanel; first += kPanel) {
      const T* weights = a.weight.pointer<T>(first);
      const int64_t count = std::min<int64_t>(kPanel, columns - first);
      const uintptr_t next = reinterpret_cast<uintptr_t>(weights) + kPanel * stride * sizeof(T);
      Panel<T> panel{weights, stride, count, width, {next, pace}};
      float bias[kPanel] = {}, sums[kRows * kPanel] = {};
      if (a.bias) a.bias.read(bias, count, first);
      for (int tile = 0; tile < tiles; ++tile) {
        const int row = first_row[tile], height = first_row[tile + 1] - row;
        panel.multiply(height, inputs + row * vectors, sums);
        for (int r = 0; r < height; ++r) {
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
