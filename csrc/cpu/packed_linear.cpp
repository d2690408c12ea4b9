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

constexpr int kTileRows = 6;            // their sums and operands fill 16 registers
constexpr int kPair = 2 * kPanel;       // outputs whose weights stay in the cache while tiles pass
constexpr int kBlockBytes = 192 << 10;  // of inputs, for one pass over the weights
constexpr int kLead = 8 * kLine;        // how far ahead a lone tile prefetches in each stream

// What the activations become, for weights of type T.
template <class T>
using Input = std::conditional_t<std::is_same_v<T, int16_t>, int16_t, float>;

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

// The first or second input of each lane's word.
template <class T>
inline Floats load_input(const char* words, int second) {
  const Words bits = load_bits<Words>(words);
  if constexpr (std::is_same_v<T, float>) {
    return Floats(bits);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return Floats(second ? bits & 0xffff0000 : bits << 16);
  } else {
    Half halves[2 * kLanes];
    store_shorts(halves, bits, bits >> 16);
    return load(halves + second * kLanes);
  }
}

// Two panels, and the prefetching that overlaps their arithmetic.
struct Pair {
  const char* first;  // in stream 0
  int64_t groups;
  int64_t stream_bytes;
  uintptr_t ahead;  // the next address to prefetch, in stream 0
  int64_t pace;     // how far that moves for each line that a tile reads
};

// Sums `wide` vectors of outputs, from output `column` of the pair, into `out` [rows,kPair]. `x` is
// [groups,rows,kGroup].
template <class T, int rows, int wide>
[[gnu::noinline]] void multiply_tile(Pair& pair, int column, const Input<T>* x, float* out) {
  constexpr bool integers = std::is_same_v<T, int16_t>;
  constexpr int per_word = 4 / sizeof(T);
  constexpr int panels = (wide * kLanes + kPanel - 1) / kPanel;
  const int64_t panel_bytes = pair.groups * kLine;
  const int64_t stream_bytes = pair.stream_bytes;
  const int64_t pace = pair.pace;
  const auto offset = [=](int output) {
    return output / kPanel * panel_bytes + output % kPanel * 4;
  };
  const char* line = pair.first + offset(column);
  uintptr_t ahead = pair.ahead;

  std::conditional_t<integers, Ints, Floats> sums[rows][wide] = {};
  for (const char* end = line + panel_bytes; line < end; line += kLine, x += rows * kGroup<T>) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma GCC unroll 2
      for (int panel = 0; panel < panels; ++panel)
        __builtin_prefetch(reinterpret_cast<void*>(ahead + stream * stream_bytes + panel * pace));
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
          if constexpr (rows * wide > 8) asm("" ::: "memory");  // no register can keep the words
        }
      }
    }
    ahead += panels * pace;
  }
  pair.ahead = ahead;
#pragma GCC unroll 6
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int j = 0; j < wide; ++j)
      store(out + r * kPair + column + j * kLanes, __builtin_convertvector(sums[r][j], Floats));
  }
}

// A tile's vectors of outputs. It takes eight sums to hide the latency of `fma`.
template <class T>
constexpr int tile_vectors(int rows) {
  return rows <= 2 && (!std::is_same_v<T, int16_t> || kLanes == 4) ? std::min(4, kPair / kLanes)
                                                                   : 2;
}

template <class T, int most = kTileRows>
void multiply_pair(Pair& pair, int rows, const Input<T>* x, float* out) {
  if constexpr (most > 1) {
    if (rows < most) return multiply_pair<T, most - 1>(pair, rows, x, out);
  }
  constexpr int wide = tile_vectors<T>(most);
  for (int column = 0; column < kPair; column += wide * kLanes)
    multiply_tile<T, most, wide>(pair, column, x, out);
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
    parallel_for(tiles_, groups_ * kGroup<T>, [&](int64_t begin, int64_t end) {
      for (int tile = begin; tile < end; ++tile) prepare(tile);
    });
  }

  void multiply(int64_t begin, int64_t end) const {
    const int64_t pair_bytes = 2 * groups_ * kLine;  // in one stream
    const int outputs = tile_vectors<T>(rows_ / tiles_) * kLanes;
    const int visits = tiles_ * std::max(kPanel / outputs, 1);  // to each line
    // A lone tile that reads lines in order prefetches just ahead of itself. Otherwise the tiles
    // share out the next pair.
    const int64_t lead = visits == 1 && outputs == kPanel ? kLead : pair_bytes;
    for (int64_t index = begin; index < end; ++index) {
      const char* const first = a_.panels.data + index * pair_bytes;
      const bool idle = lead == pair_bytes && index + 1 == end;
      Pair pair{first, groups_, a_.panels.size(1) * groups_ * kLine,
                reinterpret_cast<uintptr_t>(first) + (idle ? 0 : lead),
                idle ? 0 : (kLine + visits - 1) / visits};
      for (int64_t column = index * kPair; a_.scales && column < (index + 1) * kPair;
           column += kPanel)
        __builtin_prefetch(a_.scales.address(column));
      for (int tile = 0; tile < tiles_; ++tile) {
        alignas(kLine) float sums[kTileRows * kPair];
        multiply_pair<T>(pair, height(tile), inputs(tile), sums);
        finish(sums, tile, index * kPair);
      }
    }
  }

 private:
  int top(int tile) const { return rows_ * tile / tiles_; }
  int height(int tile) const { return top(tile + 1) - top(tile); }
  Input<T>* inputs(int tile) const { return inputs_ + top(tile) * groups_ * kGroup<T>; }

  void prepare(int tile) {
    const int64_t width = a_.x.size(-1);
    const int64_t padded = round_up(width, 2 * kLanes);
    const int rows = height(tile);
    const Buffer<float> floats(padded);
    const Buffer<int16_t> integers(padded);
    std::fill(floats + width, floats + padded, 0.0f);
    for (int r = 0; r < rows; ++r) {
      with_float_type(a_.x.dtype, [&](auto type) {
        const auto* x = a_.x.pointer<decltype(type)>() + (first_ + top(tile) + r) * width;
        convert(floats.data(), 1, x, 1, width);
      });
      const Input<T>* from;
      if constexpr (std::is_same_v<T, int16_t>) {
        scales_[top(tile) + r] = quantize(floats, width, kActivationNorm, integers);
        from = integers;
      } else {
        from = floats;
      }
      Input<T>* to = inputs(tile) + r * kGroup<T>;
      for (int64_t left = groups_; left > 0; --left, from += kGroup<T>, to += rows * kGroup<T>)
        std::memcpy(to, from, kGroup<T> * sizeof *to);
    }
  }

  // Scales a tile's sums, adds the bias, and writes the outputs from `column` on.
  void finish(const float* sums, int tile, int64_t column) const {
    const int64_t outputs = a_.out.size(-1);
    const int count = std::min<int64_t>(kPair, outputs - column);
    const int first = top(tile);
    const int rows = height(tile);
    float scales[kPair] = {};
    float bias[kPair] = {};
    if (a_.scales) a_.scales.read(scales, count, column);
    if (a_.bias) a_.bias.read(bias, count, column);
    with_float_type(a_.out.dtype, [&](auto type) {
      auto* out = a_.out.pointer<decltype(type)>() + (first_ + first) * outputs + column;
      for (int r = 0; r < rows; ++r, out += outputs) {
        for (int i = 0; i < count; i += kLanes) {
          Floats sum = load(sums + r * kPair + i);
          if constexpr (std::is_same_v<T, int16_t>)
            sum = sum * load(scales + i) * scales_[first + r];
          store_some(out + i, sum + load(bias + i), count - i);
        }
      }
    });
  }

  const PackedLinear& a_;
  const int64_t first_;
  const int rows_;
  const int tiles_;
  const int64_t groups_;
  const Buffer<Input<T>> inputs_;  // for each tile, [groups,its rows,kGroup]
  const Buffer<float> scales_;     // [rows]
};

void packed_linear(const PackedLinear& a) {
  const int64_t width = a.x.size(-1);
  require(is_packed(a.panels, a.scales, a.out.size(-1), width), "the panels do not fit x");
  int64_t rows = 1;
  for (int dim = 0; dim < a.x.ndim - 1; ++dim) rows *= a.x.size(dim);
  with_packed_type(a.panels.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t fitting = kBlockBytes / (width * sizeof(Input<T>) + 1) / kTileRows;
    const int64_t most = kTileRows * std::clamp<int64_t>(fitting, 6, 16);
    const int64_t blocks = (rows + most - 1) / most;
    for (int64_t i = 0; i < blocks; ++i) {
      const int64_t first = rows * i / blocks;
      const int count = rows * (i + 1) / blocks - first;
      const Block<T> block(a, first, count);
      parallel_for(a.panels.size(1) / 2, kPair * width * (count + 4) / 16,
                   [&](int64_t begin, int64_t end) { block.multiply(begin, end); });
    }
  });
}

LANTERN_OPERATION(packed_linear);

}  // namespace
}  // namespace lantern
