// Random numbers that depend only on a seed and a counter.
#include "runtime/operation.h"
#include "threefry.h"

namespace lantern {
namespace {

struct Uniforms : Named {
  Tensor seeds = get("seeds"), counter = get("counter");  // [B]
  Tensor out = get("out");                                // [B,n], contiguous
};

void uniforms(const Uniforms& a) {
  const int64_t n = a.out.size(1);
  parallel_for(a.out.size(0), 8 * n, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      const UniformRow row(a.seeds.integer(b), a.counter.integer(b));
      float* out = a.out.pointer<float>(b);
      for (int32_t i = 0; i < n; i += kLanes) store_some(out + i, row.at(lane_ids() + i), n - i);
    }
  });
}

LANTERN_OPERATION(uniforms);

}  // namespace
}  // namespace lantern
