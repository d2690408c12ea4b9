// What a drafter does between two passes of its network.
#include <cmath>

#include "runtime/operation.h"

namespace lantern {
namespace {

struct Likeliest : Named {
  Tensor probs = get("probs"), above = get("above");      // [B,M,V] and [B,M]
  Tensor tokens = get("tokens"), scores = get("scores");  // [B,M,k]
};

void likeliest(const Likeliest& a) {
  const int64_t rows = a.probs.size(1);
  const int width = a.probs.size(2), k = a.tokens.size(2);
  parallel_for(a.probs.size(0) * rows, width, [&](int64_t begin, int64_t end) {
    Buffer<float> p(width), best(k);
    Buffer<int> ids(k);
    std::fill_n(p + width, kLanes, 0.0f);
    for (int64_t at = begin; at < end; ++at) {
      const int64_t b = at / rows, row = at % rows;
      a.probs[b][row].read(p, width);
      std::fill_n(best.data(), k, 0.0f);
      // Few vectors hold anything above the k-th so far, so insertion is rare.
      for (int first = 0; first < width; first += kLanes) {
        if (!bits_of(load(p + first) > best[k - 1])) continue;
        for (int id = first; id < first + kLanes; ++id) {
          if (!(p[id] > best[k - 1])) continue;
          int rank = k - 1;
          for (; rank > 0 && p[id] > best[rank - 1]; --rank)
            best[rank] = best[rank - 1], ids[rank] = ids[rank - 1];
          best[rank] = p[id], ids[rank] = id;
        }
      }
      for (int rank = 0; rank < k; ++rank) {
        const float score = std::log(best[rank]) + (a.above ? a.above.real(b, row) : 0);
        a.tokens.set_integer(score > -kInfinity ? ids[rank] : -1, b, row, rank);
        a.scores.set_real(score > -kInfinity ? score : -kInfinity, b, row, rank);
      }
    }
  });
}

struct GatherInputs : Named {
  Tensor table = get("table"), ids = get("ids"), tokens = get("tokens"), states = get("states");
  Tensor picks = get("picks"), parents = get("parents");  // [B,M]
  Tensor out = get("out");                                // [R,M,2*width]
};

void gather_inputs(const GatherInputs& a) {
  const auto within = [](int64_t i, int64_t size) { return std::clamp<int64_t>(i, 0, size - 1); };
  const int64_t count = a.out.size(1), width = a.states.size(2);
  const int64_t rows = a.states.size(0) / a.tokens.size(0);
  parallel_for(a.out.size(0) * count, width, [&](int64_t begin, int64_t end) {
    Buffer<float> joined(2 * width);
    for (int64_t at = begin; at < end; ++at) {
      const int64_t row = at / count, m = at % count, b = row / rows;
      const int64_t token = a.tokens.integer(b, within(a.picks.integer(b, m), a.tokens.size(1)));
      const int64_t id = a.ids.integer(within(token, a.ids.size(0)));
      a.table[within(id, a.table.size(0))].read(joined, width);
      a.states[row][within(a.parents.integer(b, m), a.states.size(1))].read(joined + width, width);
      a.out[row][m].write(joined, 2 * width);
    }
  });
}

LANTERN_OPERATION(likeliest);
LANTERN_OPERATION(gather_inputs);

}  // namespace
}  // namespace lantern
