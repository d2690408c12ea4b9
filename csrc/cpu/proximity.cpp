// Each code's nearest other codes, a few rows at a time.
#include <utility>

#include "product.h"
#include "select.h"

namespace lantern {
namespace {

constexpr int kTile = 2 * kLanes;

struct ProximityTable : Named {
  Tensor codes = get("codes");  // [C,D]
  Tensor out = get("out");      // [R,k], contiguous: the table's rows from `first` on
  int64_t first = integer("first"), count = codes.size(0), width = codes.size(1);
};

// The codes as panels [D,kTile].
void pack(const ProximityTable& a, float* panels) {
  parallel_for(round_up(a.count, kTile) / kTile, kTile * a.width, [&](int64_t begin, int64_t end) {
    Buffer<float> code(a.width);
    for (int64_t c = begin * kTile; c < end * kTile; ++c) {
      a.codes[std::min(c, a.count - 1)].read(code, a.width);
      float* column = panels + c / kTile * kTile * a.width + c % kTile;
      for (int64_t d = 0; d < a.width; ++d) column[d * kTile] = code[d];
    }
  });
}

// Minus the squared distances from `rows` codes to all, in rows `step` apart.
void measure(const ProximityTable& a, const float* mine, int rows, const float* panels,
             float* closeness, int64_t step) {
  // Differences, since |a|² - 2ab + |b|² cancels for the nearest codes.
  const auto term = [](Floats x, Floats y, Floats sum) { return fma(y - x, y - x, sum); };
  for (int64_t c = 0; c < a.count; c += kTile) {
    const auto finish = [=](int i, int j, Floats sum) {
      store(closeness + i * step + c + j * kLanes, -min(sum, splat(FLT_MAX)));  // NaN comes last
    };
    multiply<2, 4>({mine, a.width, 1}, panels + c * a.width, rows, a.width, term, finish);
  }
}

// A stable radix sort of the survivors, nearest first, on the bits in which they differ.
class Sorter {
 public:
  explicit Sorter(int capacity) : one_(capacity), other_(capacity) {}

  void sort(const Survivors& nearest, int32_t* out, int k) {
    const int count = nearest.count;
    const auto key = [&](int i) { return bit_cast<uint32_t>(nearest.values[i]); };
    uint32_t least = ~0u, most = 0;
    for (int i = 0; i < count; ++i) least = std::min(least, key(i)), most = std::max(most, key(i));
    uint64_t *from = one_, *to = other_;  // a key above its column
    for (int i = 0; i < count; ++i) from[i] = uint64_t(key(i) - least) << 32 | nearest.columns[i];

    const int bits = 32 - __builtin_clz((most - least) | 1), passes = (bits + 9) / 10;
    const int digit = (bits + passes - 1) / passes, mask = (1 << digit) - 1;
    for (int shift = 32; shift < 32 + bits; shift += digit, std::swap(from, to)) {
      int starts[1024];
      std::fill_n(starts, mask + 1, 0);
      for (int i = 0; i < count; ++i) ++starts[from[i] >> shift & mask];
      for (int bin = 0, sum = 0; bin <= mask; ++bin) sum += std::exchange(starts[bin], int{sum});
      for (int i = 0; i < count; ++i) to[starts[from[i] >> shift & mask]++] = from[i];
    }
    for (int i = 0; i < k; ++i) out[i] = int32_t(from[i]);
  }

 private:
  Buffer<uint64_t> one_, other_;
};

void proximity_table(const ProximityTable& a) {
  const int k = a.out.size(1);
  const int64_t padded = round_up(a.count, kTile), step = padded + 16;
  Buffer<float> panels(padded * a.width);
  pack(a, panels);
  // Long codes want many rows for each read of a panel. All threads' distances stay near 64 MB.
  const int block =
      4 * std::clamp<int64_t>(std::min(a.width / 8, (4 << 20) / step / threads()), 1, 8);
  parallel_for(a.out.size(0), a.count * a.width, [&](int64_t begin, int64_t end) {
    Buffer<float> mine(block * a.width), closeness(block * step);
    Survivors nearest(a.count);
    Sorter sorter(a.count);
    for (int64_t row = begin; row < end; row += block) {
      const int rows = std::min<int64_t>(block, end - row);
      for (int i = 0; i < rows; ++i) a.codes[a.first + row + i].read(mine + i * a.width, a.width);
      measure(a, mine, rows, panels, closeness, step);
      for (int i = 0; i < rows; ++i) {
        closeness[i * step + a.first + row + i] = -kInfinity;
        nearest.reset(closeness + i * step);
        nearest.keep_top(k);
        sorter.sort(nearest, a.out.pointer<int32_t>(row + i), k);
      }
    }
  });
}

LANTERN_OPERATION(proximity_table);

}  // namespace
}  // namespace lantern
