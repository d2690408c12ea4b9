// Inverse-CDF draws without replacement.
#include "urn.h"

namespace lantern {
namespace {

struct Sample : Named {
  Tensor probs = get("probs");                          // [B,R,V]
  Tensor uniforms = get("uniforms"), out = get("out");  // [B,R,M]
};

void sample(const Sample& a) {
  const int64_t rows = a.probs.size(1);
  const int width = a.probs.size(2);
  parallel_for(a.probs.size(0) * rows, width, [&](int64_t begin, int64_t end) {
    Urn urn(width);
    for (int64_t at = begin; at < end; ++at) {
      const int64_t b = at / rows, row = at % rows;
      urn.fill(a.probs[b][row], 0, width,
               [](Floats p) { return ((p > 0.0f) & (p < kInfinity)) ? p : Floats{}; });
      for (int m = 0; m < a.out.size(2); ++m) {
        const int token = urn.draw(a.uniforms.real(b, row, m));
        a.out.set_integer(token, b, row, m);
        if (token >= 0) urn.remove(token);
      }
    }
  });
}

LANTERN_OPERATION(sample);

}  // namespace
}  // namespace lantern
