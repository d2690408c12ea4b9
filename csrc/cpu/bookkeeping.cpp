// A decoding step's index arithmetic. It is too little to share among threads.
#include "runtime/operation.h"

namespace lantern {
namespace {

// Wraps around, as torch's integers do.
int64_t add(int64_t a, int64_t b) { return uint64_t(a) + uint64_t(b); }

struct PlaceNodes : Named {
  Tensor tokens = get("tokens"), depth = get("depth"), live = get("live");  // [B,N]
  Tensor last = get("last"), count = get("count");                          // [B,1] and [B]
  Tensor inputs = get("inputs"), positions = get("positions");              // [B*rows,N]
  int64_t rows = integer("rows"), length = integer("length"), vocabulary = integer("vocabulary");
};

void place_nodes(const PlaceNodes& a) {
  for (int64_t b = 0; b < a.tokens.size(0); ++b) {
    for (int64_t n = 0; n < a.tokens.size(1); ++n) {
      const int64_t token = n == 0 ? a.last.integer(b, 0) : a.tokens.integer(b, n);
      const int64_t position = add(a.count.integer(b), a.depth.integer(b, n));
      a.live.set_integer(position <= a.length ? token : -1, b, n);
      for (int64_t row = b * a.rows; row < (b + 1) * a.rows; ++row) {
        a.inputs.set_integer(std::clamp<int64_t>(token, 0, a.vocabulary - 1), row, n);
        a.positions.set_integer(position, row, n);
      }
    }
  }
}

struct Commit : Named {
  Tensor tokens = get("tokens"), path = get("path"), count = get("count"), last = get("last");
  Tensor root = get("root"), steps = get("steps"), relaxed = get("relaxed"), status = get("status");
  Tensor packed = get("packed");  // a verdict's tokens, nodes, length, relaxed and status
  int64_t nodes = integer("nodes");
};

void commit(const Commit& a) {
  const int64_t batch = a.tokens.size(0), length = a.tokens.size(1);
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t count = a.count.integer(b);
    if (count < 0 || count >= length) continue;
    const auto field = [&](int i) { return a.packed.integer((2 * a.nodes + i) * batch + b); };
    const int64_t taken = std::clamp<int64_t>(field(0), 0, std::min(a.nodes, length - count));
    for (int64_t i = 0; i < taken; ++i) {
      a.tokens.set_integer(a.packed.integer(b * a.nodes + i), b, count + i);
      a.path.set_integer(a.packed.integer((batch + b) * a.nodes + i), b, count + i);
    }
    if (taken > 0) a.last.set_integer(a.tokens.integer(b, count + taken - 1), b, 0);
    a.steps.set_integer(add(a.steps.integer(b), 1), b);
    a.relaxed.set_integer(add(a.relaxed.integer(b), field(1)), b);
    a.status.set_integer(field(2), b);
    const int64_t advance = field(2) != 0 ? length - count : taken;
    a.count.set_integer(count + advance, b);
    for (int64_t row = 0; row < a.root.size(1); ++row)
      a.root.set_integer(add(a.root.integer(b, row), advance), b, row);
  }
}

LANTERN_OPERATION(place_nodes);
LANTERN_OPERATION(commit);

}  // namespace
}  // namespace lantern
