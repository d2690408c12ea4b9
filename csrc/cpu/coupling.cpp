// Jacobi decoding's coupling.
#include "urn.h"

namespace lantern {
namespace {

struct Couple : Named {
  Tensor p = get("p"), q = get("q"), probs = get("probs");                  // [B,N,V]
  Tensor guess = get("guess"), fill = get("fill"), tokens = get("tokens");  // [B,N]
  Tensor uniforms = get("uniforms");                                        // [B,N,2]
  Tensor temperature = get("temperature"), shift = get("shift");            // [B]
};

// The token that follows entry n's row `p`, or -1 if that row is no distribution.
int coupled(const Couple& a, int64_t b, int64_t n, const float* p, int width, Urn& urn) {
  const auto row_p = [p](int i) { return load(p + i); };
  urn.fill(width, row_p);
  if (!(urn.total() > 0)) return -1;
  if (a.temperature.real(b) == 0) return std::max_element(p, p + width) - p;
  const int x = std::clamp<int64_t>(a.guess.integer(b, n), 0, width - 1);
  const float proposed = a.q.real(b, n, x);
  if (proposed > 0) {
    if (a.uniforms.real(b, n, 1) * proposed < p[x]) return x;
    float* const q = urn.weights();
    a.q[b][n].read(q, width);
    urn.fill(width, [p, q](int i) { return max(load(p + i) - load(q + i), Floats{}); });
    if (!(urn.total() > 0)) urn.fill(width, row_p);  // rounding left nothing
  }
  return urn.draw(a.uniforms.real(b, n, 0));
}

void couple(const Couple& a) {
  const int64_t nodes = a.p.size(1);
  const int width = a.p.size(2);
  parallel_for(a.p.size(0) * nodes, width, [&](int64_t begin, int64_t end) {
    Urn urn(width);
    Buffer<float> p(width);
    for (int64_t at = begin; at < end; ++at) {
      const int64_t b = at / nodes, i = at % nodes;
      const int64_t source = i + (a.shift ? std::clamp<int64_t>(a.shift.integer(b), 0, nodes) : 0);
      int token;
      if (source >= nodes && a.fill) {
        token = std::clamp<int64_t>(a.fill.integer(b, i), 0, width - 1);
      } else {
        const int64_t n = std::min(source, nodes - 1);
        a.p[b][n].read(p, width);
        token = coupled(a, b, n, p, width, urn);
      }
      if (source >= nodes || token < 0) {
        token = std::max(token, 0);
        std::fill_n(p.data(), width, 0.0f);
        p[token] = 1;
      }
      a.tokens.set_integer(token, b, i);
      a.probs[b][i].write(p, width);
    }
  });
}

LANTERN_OPERATION(couple);

}  // namespace
}  // namespace lantern
