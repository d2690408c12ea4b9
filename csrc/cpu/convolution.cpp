// 3x3 convolutions by Winograd's algorithm (Lavin and Gray, 2015), with a quarter of the
// multiplications. Each patch of the input is transformed to P by P points, each point's C channels
// are multiplied by a [C,K] matrix, and the points are transformed to a tile of the output.
// A pixel's bits depend on neither the batch nor the threads.
#include <sys/mman.h>

#include <cmath>

#include "product.h"
#include "runtime/operation.h"

namespace lantern {
namespace {

// In one dimension, a tile is kTile @ ((kKernel @ taps) * (kPatch @ inputs)).
// F(4, 3) evaluates polynomials at 0, ±p, ±q and infinity. With the usual p = 1 and q = 2, the
// worst pixel of a tile would have four times the rounding error.
struct LargeTiles {
  static constexpr int kPoints = 6;
  static constexpr int kSide = 4;
  static constexpr float p = 0.625;
  static constexpr float q = 1.5;
  static constexpr float pp = p * p;
  static constexpr float qq = q * q;
  static constexpr float u = 1 / (2 * pp * (pp - qq));
  static constexpr float v = 1 / (2 * qq * (qq - pp));
  // clang-format off
  static constexpr float kPatch[6][6] = {{pp * qq, 0,       -pp - qq, 0,        1, 0},
                                         {0,       -p * qq, -qq,      p,        1, 0},
                                         {0,       p * qq,  -qq,      -p,       1, 0},
                                         {0,       -q * pp, -pp,      q,        1, 0},
                                         {0,       q * pp,  -pp,      -q,       1, 0},
                                         {0,       pp * qq, 0,        -pp - qq, 0, 1}};
  static constexpr float kKernel[6][3] = {{1 / (pp * qq), 0,      0},
                                          {u,             p * u,  pp * u},
                                          {u,             -p * u, pp * u},
                                          {v,             q * v,  qq * v},
                                          {v,             -q * v, qq * v},
                                          {0,             0,      1}};
  static constexpr float kTile[4][6] = {{1, 1,      1,       1,      1,       0},
                                        {0, p,      -p,      q,      -q,      0},
                                        {0, pp,     pp,      qq,     qq,      0},
                                        {0, p * pp, -p * pp, q * qq, -q * qq, 1}};
  // clang-format on
};

// F(2, 3), for images so small that transforming the weights is most of the work.
struct SmallTiles {
  static constexpr int kPoints = 4;
  static constexpr int kSide = 2;
  static constexpr float kPatch[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
  static constexpr float kKernel[4][3] = {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  static constexpr float kTile[2][4] = {{1, 1, 1, 0}, {0, 1, -1, 1}};
};

// Pixel b between a and c, doubled, gives g0 (a - b) + g b and g b + g2 (c - b), where g is the sum
// of the taps g0, g1 and g2.
struct Upsampling {
  static constexpr int kPoints = 3;
  static constexpr int kSide = 2;
  static constexpr float kPatch[3][3] = {{1, -1, 0}, {0, 1, 0}, {0, -1, 1}};
  static constexpr float kKernel[3][3] = {{1, 0, 0}, {1, 1, 1}, {0, 0, 1}};
  static constexpr float kTile[2][3] = {{1, 1, 0}, {0, 1, 1}};
};

constexpr int kWide = 2;  // vectors of outputs in a panel of weights
constexpr int kTall = 6;  // tiles that are multiplied together
constexpr int kPanel = kWide * kLanes;
constexpr int kBlock = 8 * kTall;  // tiles that share one pass over the weights
constexpr int kSkew = 16;          // floats between points, or all would share a few cache sets

// All are contiguous fp32.
struct Conv3x3 : Named {
  Tensor x = get("x");                // [B,H,W,C]
  Tensor weight = get("weight");      // [K,C,3,3]
  Tensor bias = get("bias");          // [K] or None
  Tensor gain = get("gain");          // [C] or None: the group norm's
  Tensor offset = get("offset");      // [C]
  Tensor residual = get("residual");  // like `out`, or None
  Tensor out = get("out");            // [B,H,W,K], or [B,2H,2W,K]
  int64_t groups = integer("groups");
  float eps = real("eps");
  bool upsample = integer("upsample");
  int64_t height = x.size(1);
  int64_t width = x.size(2);
  int64_t inputs = x.size(3);
  int64_t outputs = out.size(3);
};

// An image's first writing otherwise takes thousands of page faults.
void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] int64_t count) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHuge - 1) / kHuge * kHuge;
  const uintptr_t end = uintptr_t(data + count) / kHuge * kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// One row of a constant matrix times `x`. Once it is unrolled, the zeros cost nothing.
template <int n>
[[gnu::always_inline]] inline Floats dot(const float (&row)[n], const Floats (&x)[n]) {
  Floats sum = {};
  bool empty = true;
#pragma GCC unroll 6
  for (int k = 0; k < n; ++k) {
    if (row[k] == 0) continue;
    if (empty || row[k] == 1 || row[k] == -1) {
      sum = empty ? x[k] * row[k] : sum + x[k] * row[k];
    } else {
      sum = fma(x[k], splat(row[k]), sum);
    }
    empty = false;
  }
  return sum;
}

// matrix @ square @ matrix.T, where `read(i, j)` gives the square and `write(i, j, x)` takes it.
template <int m, int n, class Read, class Write>
[[gnu::always_inline]] inline void transform(const float (&matrix)[m][n], const Read& read,
                                             const Write& write) {
  Floats half[m][n];
  for (int i = 0; i < n; ++i) {
    Floats row[n];
#pragma GCC unroll 6
    for (int j = 0; j < n; ++j) row[j] = read(i, j);
#pragma GCC unroll 6
    for (int j = 0; j < m; ++j) half[j][i] = dot(matrix[j], row);
  }
  for (int j = 0; j < m; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < m; ++i) write(i, j, dot(matrix[i], half[j]));
  }
}

// The group norm of image b is x * scale[b * C + c] + shift[b * C + c].
void measure_groups(const Conv3x3& a, float* scale, float* shift) {
  const int64_t rows = a.x.size(0) * a.height;
  Buffer<float> means(rows * a.inputs);    // of each row's channels
  Buffer<float> squares(rows * a.inputs);  // of the differences from those
  parallel_for(rows, a.width * a.inputs, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* x = a.x.pointer<float>() + row * a.width * a.inputs;
      float* __restrict mean = means + row * a.inputs;
      float* __restrict square = squares + row * a.inputs;
      std::fill_n(mean, a.inputs, 0.0f);
      std::fill_n(square, a.inputs, 0.0f);
      for (int64_t i = 0; i < a.width; ++i)
        for (int64_t c = 0; c < a.inputs; ++c) mean[c] += x[i * a.inputs + c];
      for (int64_t c = 0; c < a.inputs; ++c) mean[c] /= a.width;
      for (int64_t i = 0; i < a.width; ++i) {
        for (int64_t c = 0; c < a.inputs; ++c) {
          const float difference = x[i * a.inputs + c] - mean[c];
          square[c] += difference * difference;
        }
      }
    }
  });
  const int64_t size = a.inputs / a.groups;
  for (int64_t image = 0; image < a.x.size(0); ++image) {
    for (int64_t first = 0; first < a.inputs; first += size) {
      double mean = 0;
      double mean_square = 0;
      for (int64_t row = image * a.height; row < (image + 1) * a.height; ++row) {
        for (int64_t at = row * a.inputs + first; at < row * a.inputs + first + size; ++at) {
          mean += means[at];
          mean_square += double(means[at]) * means[at] + double(squares[at]) / a.width;
        }
      }
      mean /= a.height * size;
      mean_square /= a.height * size;
      const double variance = std::max(mean_square - mean * mean, 0.0);
      for (int64_t c = first; c < first + size; ++c) {
        const double factor = a.gain.real(c) / std::sqrt(variance + a.eps);
        scale[image * a.inputs + c] = factor;
        shift[image * a.inputs + c] = a.offset.real(c) - mean * factor;
      }
    }
  }
}

template <class Algorithm>
class Convolution {
 public:
  explicit Convolution(const Conv3x3& arguments) : a(arguments) {}

  void run() const {
    prefer_huge_pages(weights, kSquare * weights_step);
    prefer_huge_pages(a.out.pointer<float>(), a.out.size(0) * a.out.stride(0));
    if (a.gain) measure_groups(a, scale, shift);
    parallel_for(padded_outputs / kPanel, kSquare * a.inputs * kPanel,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t panel = begin; panel < end; ++panel) transform_weights(panel);
                 });
    parallel_for(a.x.size(0) * rows * columns, a.inputs * a.outputs,
                 [&](int64_t begin, int64_t end) { run_tiles(begin, end); });
  }

 private:
  static constexpr int kPoints = Algorithm::kPoints;
  static constexpr int kSquare = kPoints * kPoints;
  static constexpr int kStep = kPoints - 2;  // input pixels from one tile to the next

  struct Tile {
    int64_t image;
    int64_t row;
    int64_t column;
  };

  Tile locate(int64_t tile) const {
    return {tile / columns / rows, tile / columns % rows, tile % columns};
  }

  void transform_weights(int64_t panel) const {
    for (int64_t c = 0; c < a.inputs; ++c) {
      alignas(64) float taps[9][kPanel] = {};
      for (int k = 0; k < std::min<int64_t>(kPanel, a.outputs - panel * kPanel); ++k) {
        const float* from = a.weight.pointer<float>(panel * kPanel + k, c);
        for (int tap = 0; tap < 9; ++tap) taps[tap][k] = from[tap];
      }
      for (int k = 0; k < kPanel; k += kLanes) {
        float* to = weights + (panel * a.inputs + c) * kPanel + k;
        transform(
            Algorithm::kKernel, [&](int i, int j) { return load(taps[3 * i + j] + k); },
            [&](int i, int j, Floats x) { store(to + (i * kPoints + j) * weights_step, x); });
      }
    }
  }

  // One row of the input, normed and activated, between zeros: [padded_width,padded_inputs].
  void read_row(int64_t image, int64_t row, float* to) const {
    const int64_t inputs = a.inputs;
    const int64_t step = padded_inputs;
    const int64_t width = row >= 0 && row < a.height ? a.width : 0;
    const float* from = width ? a.x.pointer<float>(image, row) : nullptr;
    const float* gain = a.gain ? scale + image * inputs : nullptr;
    const float* offset = shift + image * inputs;
    std::fill_n(to, step, 0.0f);
    std::fill(to + (1 + width) * step, to + padded_width * step, 0.0f);
    for (int64_t column = 0; column < width; ++column) {
      for (int64_t c = 0, left = inputs; left > 0; c += kLanes, left -= kLanes) {
        Floats x = load_some(from + column * inputs + c, left);
        if (gain) {
          x = fma(x, load_some(gain + c, left), load_some(offset + c, left));
          x = x / (1.0f + exp(-x));
        }
        store(to + (1 + column) * step + c, x);
      }
    }
  }

  // Writes [kSquare,padded_inputs], with `step` between points. `ring` holds the last kPoints rows
  // that were read: all but two are new at the start of a row of tiles, or all if it is `empty`.
  void transform_patch(Tile tile, float* ring, bool empty, float* points, int64_t step) const {
    const int64_t inputs = padded_inputs;
    const float* patch[kPoints];
    for (int i = 0; i < kPoints; ++i) {
      const int64_t row = tile.row * kStep + i;  // counting the padding above the image
      float* held = ring + row % kPoints * ring_step;
      if (empty || (tile.column == 0 && (tile.row == 0 || i >= 2)))
        read_row(tile.image, row - 1, held);
      patch[i] = held + tile.column * kStep * inputs;
    }
    for (int64_t c = 0; c < inputs; c += kLanes) {
      transform(
          Algorithm::kPatch, [&](int i, int j) { return load(patch[i] + j * inputs + c); },
          [&](int i, int j, Floats x) { store(points + (i * kPoints + j) * step + c, x); });
    }
  }

  // Reads [kSquare,padded_outputs], with `step` between points.
  void write_tile(Tile tile, const float* points, int64_t step) const {
    const int64_t top = tile.row * Algorithm::kSide;
    const int64_t side = tile.column * Algorithm::kSide;
    const int64_t height = a.out.size(1);
    const int64_t width = a.out.size(2);
    const int64_t outputs = a.outputs;
    const int64_t corner = ((tile.image * height + top) * width + side) * outputs;
    const float* residual = a.residual ? a.residual.pointer<float>() + corner : nullptr;
    float* out = a.out.pointer<float>() + corner;
    for (int64_t k = 0; k < outputs; k += kLanes) {
      const int64_t left = outputs - k;
      const Floats bias = a.bias ? load_some(a.bias.pointer<float>(k), left) : Floats{};
      transform(
          Algorithm::kTile,
          [&](int i, int j) { return load(points + (i * kPoints + j) * step + k); },
          [&](int i, int j, Floats x) {
            if (top + i >= height || side + j >= width) return;
            const int64_t at = (i * width + j) * outputs + k;
            x += bias;
            store_some(out + at, residual ? x + load_some(residual + at, left) : x, left);
          });
    }
  }

  void run_tiles(int64_t begin, int64_t end) const {
    const int64_t most = std::min<int64_t>(kBlock, end - begin);
    const int64_t patches_step = most * padded_inputs + kSkew;
    const int64_t products_step = most * padded_outputs + kSkew;
    Buffer<float> ring(kPoints * ring_step);
    Buffer<float> patches(kSquare * patches_step);
    Buffer<float> products(kSquare * products_step);
    for (int64_t first = begin; first < end; first += most) {
      const int count = std::min(most, end - first);
      for (int i = 0; i < count; ++i)
        transform_patch(locate(first + i), ring, first + i == begin, patches + i * padded_inputs,
                        patches_step);
      for (int point = 0; point < kSquare; ++point) {
        const Matrix left{patches + point * patches_step, padded_inputs, 1};
        for (int64_t k = 0; k < padded_outputs; k += kPanel) {
          float* to = products + point * products_step + k;
          const int64_t row_step = padded_outputs;
          multiply<kWide, kTall>(
              left, weights + point * weights_step + k * a.inputs, count, a.inputs,
              [](Floats x, Floats weight, Floats sum) { return fma(x, weight, sum); },
              [=](int i, int j, Floats sum) { store(to + i * row_step + j * kLanes, sum); });
        }
      }
      for (int i = 0; i < count; ++i)
        write_tile(locate(first + i), products + i * padded_outputs, products_step);
    }
  }

  const Conv3x3& a;
  const int64_t rows = (a.height + kStep - 1) / kStep;  // of tiles
  const int64_t columns = (a.width + kStep - 1) / kStep;
  const int64_t padded_inputs = round_up(a.inputs);
  const int64_t padded_outputs = round_up(a.outputs, kPanel);
  const int64_t padded_width = columns * kStep + 2;
  const int64_t ring_step = padded_width * padded_inputs + kSkew;
  const int64_t weights_step = a.inputs * padded_outputs + kSkew;
  const Buffer<float> weights{kSquare * weights_step};  // [kSquare,panels,C,kPanel]
  const Buffer<float> scale{a.x.size(0) * a.inputs};
  const Buffer<float> shift{a.x.size(0) * a.inputs};
};

void conv3x3(const Conv3x3& a) {
  if (a.upsample) return Convolution<Upsampling>(a).run();
  if (a.height * a.width <= 512) return Convolution<SmallTiles>(a).run();
  Convolution<LargeTiles>(a).run();
}

LANTERN_OPERATION(conv3x3);

}  // namespace
}  // namespace lantern
