// The target distribution on its own.
#include "row.h"

namespace lantern {
namespace {

struct Distribution : Named {
  Target target = *this;
  Tensor out = get("out");  // [B,R,V], contiguous
};

void write(const Row& row, int lo, float* out, int vocabulary) {
  const float scale = 1 / row.urn.total(), *weights = row.urn.weights();
  if (row.columns) {
    std::fill_n(out, vocabulary, 0.0f);
    for (int i = 0; i < row.count; ++i) out[lo + row.columns[i]] = weights[i] * scale;
    return;
  }
  const int width = row.width;
  std::fill_n(out, lo, 0.0f);
  for (int i = 0; i < width; ++i) out[lo + i] = weights[i] * scale;
  std::fill(out + lo + width, out + vocabulary, 0.0f);
}

void distribution(const Distribution& a) {
  const int64_t rows = a.out.size(1), vocabulary = a.out.size(2);
  parallel_for(a.out.size(0) * rows, 4 * vocabulary, [&](int64_t begin, int64_t end) {
    Row row(a.target.width);
    for (int64_t at = begin; at < end; ++at) {
      const Filters filters = a.target.filters(at / rows);
      float* out = a.out.pointer<float>() + at * vocabulary;
      if (filters.valid && row.guide(a.target, at / rows, at % rows, filters)) {
        row.filter(filters);
        row.weigh(filters.temperature);
        write(row, a.target.lo, out, vocabulary);
      } else {
        std::fill_n(out, vocabulary, kNaN);
      }
    }
  });
}

LANTERN_OPERATION(distribution);

}  // namespace
}  // namespace lantern
