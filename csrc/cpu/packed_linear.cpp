// x @ weight.T for a packed weight.
//
// Outputs lie along the lanes, and each is summed over its inputs in order. So a row's result is
// the same whatever rows come with it, and on any number of threads.
#include "panels.h"

namespace lantern {
namespace {

struct PackedLinear : Named {
  Tensor x = get("x");  // [...,K], contiguous
  Tensor panels = get("panels");
  Tensor scales = get("scales");  // [N], or None for floats
  Tensor bias = get("bias");      // [N] or None
  Tensor out = get("out");        // [...,N], contiguous
};

constexpr int kTileRows = 6;                // their sums and operands fill 16 registers
constexpr int kBlockRows = 16 * kTileRows;  // at most, in one pass over the weights
constexpr int kBlockBytes = 192 << 10;      // of those rows, unless that leaves too few
constexpr int kPair = 2 * kPanel;           // outputs that are finished together
constexpr int kChunk = 32;        // groups that stay in the first cache while the tiles take turns
constexpr int kLead = 8 * kLine;  // how far ahead a lone tile prefetches in each stream

// What the activations become, for weights of type T.
template <class T>
using Input = std::conditional_t<std::is_same_v<T, int16_t>, int16_t, float>;

template <class T>
using Sum = std::conditional_t<std::is_same_v<T, int16_t>, int32_t, float>;

// Adds the products of each lane's two int16s with the two at `pair`.
inline Ints add_pairs(Ints sums, Ints weights, Ints pair) {
#if defined(LANTERN_AVX512)
  return sums + Ints(_mm512_madd_epi16(__m512i(weights), __m512i(pair)));
#elif defined(LANTERN_AVX2)
  return sums + Ints(_mm256_madd_epi16(__m256i(weights), __m256i(pair)));
#elif defined(LANTERN_SSE2)
  return sums + Ints(_mm_madd_epi16(__m128i(weights), __m128i(pair)));
#else
  // Unsigned, so that panels which `pack` did not make can only give a wrong number.
  const auto low = [](Ints x) { return Words(Ints(Words(x) << 16) >> 16); };
  const auto high = [](Ints x) { return Words(x >> 16); };
  return Ints(Words(sums) + low(weights) * low(pair) + high(weights) * high(pair));
#endif
}

// The first or second input of a line, for a vector of outputs from `at` on.
template <class T>
inline Floats load_input(const char* at, int second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words bits = load_bits<Words>(at);
    return Floats(second ? bits & 0xffff0000 : bits << 16);
  } else {
    return load(reinterpret_cast<const T*>(at) + second * kPanel);
  }
}

// `x` is computed before any load that follows.
inline void settle([[maybe_unused]] Floats& x) {
#if defined(LANTERN_AVX512) || defined(LANTERN_AVX2) || defined(LANTERN_SSE2)
  asm volatile("" : "+v"(x) : : "memory");
#endif
}

// Some groups of a pair of panels, and the prefetching that overlaps their arithmetic.
struct Chunk {
  const char* first;  // in stream 0
  int64_t groups;
  int64_t panel_bytes;
  int64_t stream_bytes;
  uintptr_t ahead;  // the next address to prefetch, in stream 0
  int64_t pace;     // how far that moves for each group that a tile reads
};

// Adds to `wide` vectors of each row of `out` [rows,kPair], from `column` on. `x` is
// [groups,rows,kGroup].
template <class T, int rows, int wide>
[[gnu::noinline]] void multiply_tile(Chunk& chunk, int column, const Input<T>* x, Sum<T>* out) {
  constexpr bool integers = std::is_same_v<T, int16_t>;
  constexpr int per_word = 4 / sizeof(T);
  constexpr int panels = (wide * kLanes + kPanel - 1) / kPanel;
  const int64_t panel_bytes = chunk.panel_bytes;
  const int64_t stream_bytes = chunk.stream_bytes;
  const int64_t pace = chunk.pace;
  const auto offset = [=](int output) {
    return output / kPanel * panel_bytes + output % kPanel * (std::is_same_v<T, Half> ? 2 : 4);
  };
  const char* line = chunk.first + offset(column);
  uintptr_t ahead = chunk.ahead;

  std::conditional_t<integers, Ints, Floats> sums[rows][wide];
#pragma GCC unroll 12
  for (int i = 0; i < rows * wide; ++i)
    sums[i / wide][i % wide] = load(out + i / wide * kPair + column + i % wide * kLanes);
  for (const char* end = line + chunk.groups * kLine; line < end;
       line += kLine, x += rows * kGroup<T>) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma GCC unroll 2
      for (int panel = 0; panel < panels; ++panel)
        __builtin_prefetch(
            reinterpret_cast<void*>(ahead + stream * stream_bytes + panel * panel_bytes));
      const char* const words = line + stream * stream_bytes;
      if constexpr (integers) {
        Ints weights[wide];
#pragma GCC unroll 4
        for (int j = 0; j < wide; ++j)
          weights[j] = in_register(load_bits<Ints>(words + offset(j * kLanes)));
#pragma GCC unroll 6
        for (int r = 0; r < rows; ++r) {
          const Ints inputs = Ints{} + load_bits<int32_t>(x + r * kGroup<T> + 2 * stream);
#pragma GCC unroll 4
          for (int j = 0; j < wide; ++j)
            sums[r][j] = in_register(add_pairs(sums[r][j], weights[j], inputs));
        }
      } else {
#pragma GCC unroll 2
        for (int half = 0; half < per_word; ++half) {
          Floats weights[wide];
#pragma GCC unroll 4
          for (int j = 0; j < wide; ++j)
            weights[j] = in_register(load_input<T>(words + offset(j * kLanes), half));
#pragma GCC unroll 6
          for (int r = 0; r < rows; ++r) {
            const Floats input = splat(x[r * kGroup<T> + per_word * stream + half]);
#pragma GCC unroll 4
            for (int j = 0; j < wide; ++j) sums[r][j] = fma(input, weights[j], sums[r][j]);
          }
          // Or the compiler reorders the sums across steps, and runs out of registers.
#pragma GCC unroll 12
          for (int i = 0; i < rows * wide; ++i) settle(sums[i / wide][i % wide]);
        }
      }
    }
    ahead += pace;
  }
  chunk.ahead = ahead;
#pragma GCC unroll 6
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int j = 0; j < wide; ++j) store(out + r * kPair + column + j * kLanes, sums[r][j]);
  }
}

// A tile's vectors of outputs. Few rows take a whole line at once, and two lines of 16-bit floats,
// whose sums would otherwise wait for each other.
template <class T>
constexpr int tile_vectors(int rows) {
  const bool narrow_floats = sizeof(T) < sizeof(Input<T>);
  return rows <= 2 && (kLanes == 4 || (kLanes == 8 && narrow_floats)) ? 4 : 2;
}

template <class T, int most = kTileRows>
void multiply_rows(int rows, Chunk& chunk, int column, const Input<T>* x, Sum<T>* out) {
  if constexpr (most > 1) {
    if (rows < most) return multiply_rows<T, most - 1>(rows, chunk, column, x, out);
  }
  multiply_tile<T, most, tile_vectors<T>(most)>(chunk, column, x, out);
}

// Rows that share one pass over the weights, split evenly among tiles.
template <class T>
class Block {
 public:
  Block(const PackedLinear& a, int64_t first, int rows)
      : a_(a),
        first_(first),
        rows_(rows),
        tiles_((rows + kTileRows - 1) / kTileRows),
        groups_(a.panels.size(2)),
        inputs_(rows * groups_ * kGroup<T>),
        scales_(rows) {
    for (int tile = 0; tile <= tiles_; ++tile) tops_[tile] = rows * tile / tiles_;
    parallel_for(tiles_, groups_ * kGroup<T>, [&](int64_t begin, int64_t end) {
      for (int tile = begin; tile < end; ++tile) prepare(tile);
    });
  }

  void multiply(int64_t pair) const {
    const int outputs = tile_vectors<T>(height(0)) * kLanes;  // a tile's, and the same for all
    const int span = std::max(outputs, kPanel);
    const int visits = tiles_ * (span / outputs);  // to each line
    const int64_t step = visits == 1 ? groups_ : kChunk;
    const int64_t panel_bytes = groups_ * kLine;
    Chunk chunk{
        nullptr, 0, panel_bytes, a_.panels.size(1) * panel_bytes, 0, (kLine + visits - 1) / visits};
    alignas(kLine) Sum<T> sums[kBlockRows * kPair];
    std::fill_n(sums, rows_ * kPair, 0);
    for (int first = 0; first < kPair; first += span) {
      if (a_.scales) __builtin_prefetch(a_.scales.address(pair * kPair + first));
      for (int64_t group = 0; group < groups_; group += step) {
        chunk.first = a_.panels.data + 2 * pair * panel_bytes + group * kLine;
        chunk.groups = std::min(step, groups_ - group);
        // A lone tile prefetches just ahead of itself. Several share out the next chunk.
        int64_t lead = visits == 1 ? kLead : std::min<int64_t>(kChunk, groups_) * kLine;
        if (visits > 1 && span == kPair && group + step >= groups_) lead += panel_bytes;
        chunk.ahead =
            reinterpret_cast<uintptr_t>(chunk.first) + first / kPanel * panel_bytes + lead;
        for (int tile = 0; tile < tiles_; ++tile) {
          const Input<T>* x = inputs(tile) + group * height(tile) * kGroup<T>;
          for (int column = first; column < first + span; column += outputs)
            multiply_rows<T>(height(tile), chunk, column, x, sums + tops_[tile] * kPair);
        }
      }
    }
    finish(sums, pair * kPair);
  }

 private:
  int height(int tile) const { return tops_[tile + 1] - tops_[tile]; }
  Input<T>* inputs(int tile) const { return inputs_ + tops_[tile] * groups_ * kGroup<T>; }

  void prepare(int tile) {
    const int64_t width = a_.x.size(-1);
    const int64_t padded = round_up(width, 2 * kLanes);
    const int rows = height(tile);
    const Buffer<float> floats(padded);
    const Buffer<int16_t> integers(padded);
    std::fill(floats + width, floats + padded, 0.0f);
    for (int r = 0; r < rows; ++r) {
      with_float_type(a_.x.dtype, [&](auto type) {
        const auto* x = a_.x.pointer<decltype(type)>() + (first_ + tops_[tile] + r) * width;
        convert(floats.data(), 1, x, 1, width);
      });
      const Input<T>* from;
      if constexpr (std::is_same_v<T, int16_t>) {
        scales_[tops_[tile] + r] = quantize(floats, width, kActivationNorm, integers);
        from = integers;
      } else {
        from = floats;
      }
      Input<T>* to = inputs(tile) + r * kGroup<T>;
      for (int64_t left = groups_; left > 0; --left, from += kGroup<T>, to += rows * kGroup<T>)
        std::memcpy(to, from, kGroup<T> * sizeof *to);
    }
  }

  // Scales `sums` [rows,kPair], adds the bias, and writes the outputs from `column` on.
  void finish(const Sum<T>* sums, int64_t column) const {
    const int64_t outputs = a_.out.size(-1);
    const int count = std::min<int64_t>(kPair, outputs - column);
    float bias[kPair] = {};
    if (a_.bias) a_.bias.read(bias, count, column);
    with_float_type(a_.out.dtype, [&](auto type) {
      for (int i = 0; i < count; i += kLanes) {
        auto* out = a_.out.pointer<decltype(type)>() + first_ * outputs + column + i;
        Floats scales = {};
        if (a_.scales) scales = load_some(a_.scales.pointer<float>() + column + i, count - i);
        for (int r = 0; r < rows_; ++r) {
          Floats sum = __builtin_convertvector(load(sums + r * kPair + i), Floats);
          if constexpr (std::is_same_v<T, int16_t>) sum = sum * scales * scales_[r];
          store_some(out + r * outputs, sum + load(bias + i), count - i);
        }
      }
    });
  }

  const PackedLinear& a_;
  const int64_t first_;
  const int rows_;
  const int tiles_;
  const int64_t groups_;
  int tops_[kBlockRows / kTileRows + 1];  // each tile's first row
  const Buffer<Input<T>> inputs_;         // for each tile, [groups,its rows,kGroup]
  const Buffer<float> scales_;            // [rows]
};

void packed_linear(const PackedLinear& a) {
  const int64_t width = a.x.size(-1);
  require(is_packed(a.panels, a.scales, a.out.size(-1), width), "the panels do not fit x");
  int64_t rows = 1;
  for (int dim = 0; dim < a.x.ndim - 1; ++dim) rows *= a.x.size(dim);
  with_packed_type(a.panels.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t fitting = kBlockBytes / (width * sizeof(Input<T>) + 1);
    const int64_t most = std::clamp<int64_t>(fitting, 6 * kTileRows, kBlockRows);
    const int64_t blocks = (rows + most - 1) / most;
    for (int64_t i = 0; i < blocks; ++i) {
      const int64_t first = rows * i / blocks;
      const int count = rows * (i + 1) / blocks - first;
      const Block<T> block(a, first, count);
      parallel_for(a.panels.size(1) / 2, kPair * width * (count + 4) / 16,
                   [&](int64_t begin, int64_t end) {
                     for (int64_t pair = begin; pair < end; ++pair) block.multiply(pair);
                   });
    }
  });
}

LANTERN_OPERATION(packed_linear);

}  // namespace
}  // namespace lantern
