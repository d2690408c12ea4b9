// Bounded aggregation on its own.
#include "pool.h"

namespace lantern {
namespace {

struct Aggregate : Named {
  Tensor probs = get("probs");                                              // [B,R,V]
  Tensor tokens = get("tokens"), mass = get("mass"), count = get("count");  // [B,R,M]
  Pooling pooling{*this, 0, int(probs.size(2))};
};

Pool pool_token(const Pooling& pooling, int64_t request, const Tensor& probs, int64_t token) {
  if (!pooling.valid(request)) return {kNaN, 0};
  if (token < 0 || token >= probs.size(0)) return {};
  const float own = probs.real(token);
  if (!pooling.lists(token)) return {own, 0};
  const Pool pool = with_float_type(probs.dtype, [&](auto type) {
    const auto* row = probs.pointer<decltype(type)>();
    const auto masses_of = [row, step = probs.stride(0)](Ints columns) {
      Floats masses = {};
      for (int lane = 0; lane < kLanes; ++lane) masses[lane] = to_float(row[columns[lane] * step]);
      return masses;
    };
    return pooling.pool(token, pooling.budget(request, own), kInfinity, masses_of, [](auto...) {});
  });
  return {own + float(pool.mass), pool.size};
}

void aggregate(const Aggregate& a) {
  const int64_t rows = a.tokens.size(1), candidates = a.tokens.size(2);
  const int64_t work = 16 + 4 * a.pooling.neighbors();
  parallel_for(a.tokens.size(0) * rows * candidates, work, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t b = at / candidates / rows, row = at / candidates % rows, m = at % candidates;
      const Pool pool = pool_token(a.pooling, b, a.probs[b][row], a.tokens.integer(b, row, m));
      a.mass.set_real(pool.mass, b, row, m);
      a.count.set_integer(pool.size, b, row, m);
    }
  });
}

LANTERN_OPERATION(aggregate);

}  // namespace
}  // namespace lantern
