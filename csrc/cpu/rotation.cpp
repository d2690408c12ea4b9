// Rotary embedding with both cache writes, as lantern_kernels/ops/rotation.py defines it.
#include <cmath>

#include "runtime/operation.h"

namespace lantern {
namespace {

constexpr int kMaxWidth = 256;
constexpr float kHeadNormEps = 1e-5f;

struct RotateAndStore : Named {
  Tensor qkv = get("qkv");                        // [R,M,(H+2*Hkv)*D]
  Tensor q = get("q");                            // [R,H,M,D]
  Tensor cache = get("cache")[integer("layer")];  // [2,R,Hkv,S,D]
  Tensor root = get("root");                      // [R], or None for slot 0
  Tensor shift = get("shift");                    // [R]
  Tensor depth = get("depth");                    // [N], [R,N], or None for a chain
  Tensor rates = get("rates");                    // [D/2]
  float scale = real("scale");
  int64_t grid = integer("grid");
  Tensor q_weight = get("q_weight");  // [H,D] or None
  Tensor q_bias = get("q_bias");
  Tensor k_weight = get("k_weight");  // [Hkv,D] or None
  Tensor k_bias = get("k_bias");
};

// One token's rotation, which all its heads share.
class Turn {
 public:
  Turn(const RotateAndStore& a, int64_t position) : pairs_(a.rates.size(0)), adjacent_(a.grid) {
    const float gain = a.grid && position < 0 ? 0 : a.scale;
    const float row = a.grid ? position / a.grid : position;
    const float column = a.grid ? position % a.grid : position;
    for (int j = 0; j < pairs_; ++j) {
      const float angle = (j < pairs_ / 2 ? row : column) * *a.rates.pointer<float>(j);
      cos_[j] = std::cos(angle) * gain;
      sin_[j] = std::sin(angle) * gain;
    }
  }

  void apply(float* x) const { adjacent_ ? turn<2>(x, x + 1) : turn<1>(x, x + pairs_); }

 private:
  template <int step>
  void turn(float* first, float* second) const {
    for (int j = 0; j < pairs_; ++j) {
      const float a = first[j * step];
      const float b = second[j * step];
      first[j * step] = a * cos_[j] - b * sin_[j];
      second[j * step] = b * cos_[j] + a * sin_[j];
    }
  }

  int pairs_;
  bool adjacent_;
  float cos_[kMaxWidth / 2];
  float sin_[kMaxWidth / 2];
};

void layer_norm(float* x, int width, const Tensor& weight, const Tensor& bias) {
  Floats sum = {};
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) sum += load_some(x + i, width - i);
  const float mean = sum_of(sum) / width;
  for (int i = 0; i < width; i += kLanes) {
    const Floats centred = load_some(x + i, width - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / width + kHeadNormEps);
  float gain[kMaxWidth];
  float offset[kMaxWidth];
  weight.read(gain, width);
  bias.read(offset, width);
  for (int i = 0; i < width; ++i) x[i] = (x[i] - mean) * scale * gain[i] + offset[i];
}

void rotate_token(const RotateAndStore& a, int64_t row, int64_t entry) {
  const int64_t heads = a.q.size(1);
  const int64_t count = a.q.size(2);
  const int64_t width = a.q.size(3);
  const int64_t kv_heads = a.cache.size(2);
  const int64_t slots = a.cache.size(3);
  const int64_t node = a.depth ? a.depth.size(-1) - count + entry : entry;
  const int64_t depth =
      !a.depth ? node : (a.depth.ndim == 2 ? a.depth[row] : a.depth).integer(node);
  const uint64_t root = a.root.integer(row);  // unsigned, so that any sum is defined
  const uint64_t slot = root + node;
  // Each head's slot is a miss of its own, so ask for them all before the first is written.
  for (int64_t h = 0; slot < uint64_t(slots) && h < 2 * kv_heads; ++h) {
    const char* entry = a.cache.address(h % 2, row, h / 2, slot);
    for (int byte = 0; byte < width * a.cache.item_size(); byte += 64)
      __builtin_prefetch(entry + byte, 1);
  }
  const Turn turn(a, root + depth + a.shift.integer(row));

  const Tensor token = a.qkv[row][entry];
  float x[kMaxWidth];
  for (int64_t h = 0; h < heads; ++h) {
    token.read(x, width, h * width);
    if (a.q_weight) layer_norm(x, width, a.q_weight[h], a.q_bias[h]);
    turn.apply(x);
    a.q[row][h][entry].write(x, width);
  }
  if (slot >= uint64_t(slots)) return;
  for (int64_t h = 0; h < kv_heads; ++h) {
    token.read(x, width, (heads + h) * width);
    if (a.k_weight) layer_norm(x, width, a.k_weight[h], a.k_bias[h]);
    turn.apply(x);
    a.cache[0][row][h][slot].write(x, width);
    token.read(x, width, (heads + kv_heads + h) * width);
    a.cache[1][row][h][slot].write(x, width);
  }
}

void rotate_and_store(const RotateAndStore& a) {
  require(a.q.size(3) <= kMaxWidth, "a head has at most 256 columns");
  const int64_t count = a.qkv.size(1);
  parallel_for(a.qkv.size(0) * count, 2 * a.qkv.size(2), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) rotate_token(a, token / count, token % count);
  });
}

LANTERN_OPERATION(rotate_and_store);

}  // namespace
}  // namespace lantern
