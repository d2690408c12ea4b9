// x @ weight.T for few rows and a weight that is not packed, where the time goes in reading the
// weights once.
//
// Each output is a dot product along the lanes, in fp32, in an order that depends only on the
// width: a row's result is the same whatever rows come with it, and on any number of threads.
#include <array>

#include "product.h"
#include "runtime/operation.h"

namespace lantern {
namespace {

struct Linear : Named {
  Tensor x = get("x");            // [...,K], contiguous
  Tensor weight = get("weight");  // [N,K], with contiguous rows
  Tensor bias = get("bias");      // [N] or None
  Tensor out = get("out");        // [...,N], contiguous, in fp32 or as `x`
};

constexpr int kRows = 4;            // a tile, whose sums stay in registers
constexpr int kStep = 2 * kLanes;   // inputs a turn of the inner loop: one load of bf16 weights
constexpr int kBlock = 64 * kRows;  // rows a pass over the weights
constexpr int kLine = 64;           // bytes

// A panel is the columns whose weights stay in the cache while the tiles pass. It takes a run of
// them from each quarter of the matrix: a core reads four streams half again as fast as one.
constexpr int kStreams = 4;
constexpr int kRun = 8;
constexpr int kPanel = kStreams * kRun;

// A tile's columns. It takes eight sums to hide the latency of `fma`, and there are 16 or 32
// registers.
#if defined(LANTERN_AVX512) || defined(LANTERN_NEON)
constexpr int tile_columns(int) { return 4; }
#else
constexpr int tile_columns(int rows) { return rows > 2 ? 2 : 4; }
#endif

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

// A tile prefetches from each stream in turn, once for each line of weights that it reads. It
// starts `lead` bytes into the panel's runs, and goes `pace` bytes at a time.
struct Prefetch {
  int64_t lead;
  int64_t pace;
};

template <class T>
struct Panel {
  const T* columns[kPanel];  // [kStreams,kRun]
  int64_t width;             // a whole number of steps

  // `x` is [steps,2,rows] vectors, and `out` [rows,kPanel].
  template <int rows>
  [[gnu::noinline]] void multiply_tile(const Floats* x, float* out, Prefetch prefetch) const {
    constexpr int wide = tile_columns(rows);
    constexpr int lines = (wide * kStep * sizeof(T) + kLine - 1) / kLine;
    const int64_t end = width;
    std::array<uintptr_t, kStreams> ahead;
    for (int s = 0; s < kStreams; ++s) ahead[s] = uintptr_t(columns[s * kRun]) + prefetch.lead;
    const auto entry = [](int turn) { return turn % kStreams * kRun + turn / kStreams; };
    Floats all[rows * kPanel];
    for (int first = 0; first < kPanel; first += wide) {
      const T* w[wide];
      for (int c = 0; c < wide; ++c) w[c] = columns[entry(first + c)];
      Floats sums[rows * wide];
#pragma GCC unroll 16
      for (Floats& sum : sums) sum = Floats{};
      const Floats* inputs = x;
      for (int64_t k = 0; k < end; k += kStep) {
#pragma GCC unroll 8
        for (int line = 0; line < lines; ++line) {
          __builtin_prefetch(reinterpret_cast<void*>(ahead[0]), 0, 2);
          ahead = {ahead[1], ahead[2], ahead[3], ahead[0] + prefetch.pace};
        }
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
      for (int i = 0; i < rows * wide; ++i)
        all[i / wide * kPanel + entry(first + i % wide)] = sums[i];
    }
    for (int i = 0; i < rows * kPanel; i += 4) store_totals(out + i, all + i);
  }

  template <int most = kRows>
  void multiply(int rows, const Floats* x, float* out, Prefetch prefetch) const {
    if (rows == most) return multiply_tile<most>(x, out, prefetch);
    if constexpr (most > 1) multiply<most - 1>(rows, x, out, prefetch);
  }
};

// Copies a row, with zeros up to a whole number of steps.
template <class T>
const T* pad(const T* from, int64_t width, T* to) {
  std::fill_n(std::copy_n(from, width, to), round_up(width, kStep) - width, T{});
  return to;
}

// Lays out a tile's `rows` as [steps,2,rows] vectors of fp32, in `load_half`'s order.
template <class T>
void interleave(const T* x, int rows, int64_t width, Floats* to) {
  for (int64_t k = 0; k < width; k += kStep, to += 2 * rows) {
    for (int r = 0; r < rows; ++r) {
      T end[kStep];
      const T* step = x + r * width + k;
      if (k + kStep > width) step = pad(step, width - k, end);
      to[r] = load_half(step, 0);
      to[rows + r] = load_half(step, 1);
    }
  }
}

// Writes one row's results for the panel whose runs start at `first`, `quarter` apart.
template <class T>
void store_runs(const float* sums, const float* bias, T* row, int64_t first, int64_t quarter,
                int64_t columns) {
  T results[kPanel];
  for (int i = 0; i < kPanel; i += kLanes) store(results + i, load(sums + i) + load(bias + i));
  for (const T* run = results; run < results + kPanel; run += kRun, first += quarter) {
    if (first + kRun <= columns) {
      std::memcpy(row + first, run, kRun * sizeof(T));
    } else if (first < columns) {
      std::copy_n(run, columns - first, row + first);
    }
  }
}

template <class T, class Out>
void multiply_block(const Linear& a, const T* x, int rows, Out* out) {
  const int64_t columns = a.weight.size(0);
  const int64_t width = a.weight.size(1);
  const int64_t stride = a.weight.stride(0);
  const int64_t padded = round_up(width, kStep);
  const int64_t vectors = padded / kLanes;
  const int tiles = (rows + kRows - 1) / kRows;
  const auto height = [&](int row) { return std::min(kRows, rows - row); };

  const Buffer<Floats> inputs(rows * vectors);
  parallel_for(tiles, width, [&](int64_t begin, int64_t end) {
    for (int row = begin * kRows; row < end * kRows; row += kRows)
      interleave(x + row * width, height(row), width, inputs + row * vectors);
  });

  // One tile prefetches just ahead of itself. Several share out the next panel, so that its
  // reading overlaps all of their arithmetic.
  const int64_t column_bytes = stride * sizeof(T);
  const int64_t share = kRun * column_bytes / tiles;
  const int64_t lead = tiles > 1 ? kRun * column_bytes : 8 * kLine;
  const int64_t pace = (kLine + tiles - 1) / tiles;

  const int64_t quarter = round_up(columns, kPanel) / kStreams;
  parallel_for(quarter / kRun, kPanel * width * tiles / 4, [&](int64_t begin, int64_t end) {
    const Buffer<T> copies(padded == width ? 0 : kPanel * padded);
    for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
      Panel<T> panel{{}, padded};
      float bias[kPanel] = {};
      float sums[kRows * kPanel];
      for (int i = 0; i < kPanel; ++i) {  // the last column stands in for those past the end
        const int64_t column = std::min(i / kRun * quarter + first + i % kRun, columns - 1);
        const T* weights = a.weight.pointer<T>() + column * stride;
        panel.columns[i] = padded == width ? weights : pad(weights, width, copies + i * padded);
        if (a.bias) bias[i] = a.bias.real(column);
      }
      for (int row = 0; row < rows; row += kRows) {
        const Prefetch prefetch{lead + row / kRows * share, pace};
        panel.multiply(height(row), inputs + row * vectors, sums, prefetch);
        for (int r = 0; r < height(row); ++r)
          store_runs(sums + r * kPanel, bias, out + (row + r) * columns, first, quarter, columns);
      }
    }
  });
}

void linear(const Linear& a) {
  const int64_t columns = a.weight.size(0);
  const int64_t width = a.weight.size(1);
  int64_t rows = 1;
  for (int dim = 0; dim < a.x.ndim - 1; ++dim) rows *= a.x.size(dim);
  with_float_type(a.x.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < rows; row += kBlock) {
      const T* x = a.x.pointer<T>() + row * width;
      const int count = std::min<int64_t>(kBlock, rows - row);
      if (a.out.dtype == kFloat32) {
        multiply_block(a, x, count, a.out.pointer<float>() + row * columns);
      } else {
        multiply_block(a, x, count, a.out.pointer<T>() + row * columns);
      }
    }
  });
}

LANTERN_OPERATION(linear);

}  // namespace
}  // namespace lantern
