// The best tokens under shared noise, and the walk along a tree that follows them.
#include "drafts.h"
#include "noise.h"
#include "row.h"

namespace lantern {
namespace {

struct Noisy : Named {
  Target target = *this;
  Tensor seeds = get("seeds");                                            // [B]
  Tensor top_tokens = get("top_tokens"), top_scores = get("top_scores");  // [B,R,k], contiguous
};

// One thread's workspace.
class Picker {
 public:
  explicit Picker(const Noisy& a) : a_(a), row_(a.target.width), noise_(a.target.width) {}

  // Writes a row's k best tokens and their scores.
  void pick(int64_t request, int64_t row, uint64_t position, int k, int64_t* tokens,
            float* scores) {
    const Filters filters = a_.target.filters(request);
    const bool sound = filters.valid && row_.guide(a_.target, request, row, filters);
    std::fill_n(tokens, k, -1), std::fill_n(scores, k, sound ? -kInfinity : kNaN);
    if (!sound) return;
    row_.filter(filters);
    if (!filters.greedy) draw(NoiseRow(a_.seeds.integer(request), position));

    const float rate = std::min(1 / filters.temperature, FLT_MAX);
    for (int i = 0; i < row_.count; i += kLanes) {
      Floats score = (load_some(row_.values + i, row_.count - i, -kInfinity) - row_.peak) * rate;
      if (!filters.greedy) score += load(noise_ + i);
      // Columns ascend, so a tie stays with the lowest.
      for (unsigned bits = bits_of(score > scores[k - 1]); bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        int rank = k;
        for (; rank > 0 && score[lane] > scores[rank - 1]; --rank)
          if (rank < k) scores[rank] = scores[rank - 1], tokens[rank] = tokens[rank - 1];
        if (rank < k)
          scores[rank] = score[lane], tokens[rank] = a_.target.lo + row_.column(i + lane);
      }
    }
  }

  // Fills a row of the results. One that is not `wanted` is not read.
  void keep(int64_t request, int64_t row, uint64_t position, bool wanted) {
    int64_t* tokens = a_.top_tokens.pointer<int64_t>(request, row);
    float* scores = a_.top_scores.pointer<float>(request, row);
    const int k = a_.top_tokens.size(2);
    if (wanted) return pick(request, row, position, k, tokens, scores);
    std::fill_n(tokens, k, -1), std::fill_n(scores, k, -kInfinity);
  }

 private:
  void draw(const NoiseRow& source) {
    float* const noise = noise_;
    const auto fill = [=, count = row_.count](auto at) {
      for (int i = 0; i < count; i += kLanes) store(noise + i, at(i));
    };
    const uint32_t lo = a_.target.lo;
    fill([&](int i) { return source.uniform(Ints(Words(row_.columns_from(i)) + lo)); });
    fill([=](int i) { return NoiseRow::exponential(load(noise + i)); });
    fill([=](int i) { return NoiseRow::gumbel(load(noise + i)); });
  }

  const Noisy& a_;
  Row row_;
  Buffer<float> noise_;  // of the survivors
};

int64_t row_work(const Target& target) { return 1024 + 8 * target.width; }

struct NoisyTopK : Noisy {
  Tensor positions = get("positions");  // [B,R]
};

void noisy_top_k(const NoisyTopK& a) {
  const int64_t rows = a.positions.size(1);
  parallel_for(a.positions.size(0) * rows, row_work(a.target), [&](int64_t begin, int64_t end) {
    Picker picker(a);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t position = a.positions.integer(i / rows, i % rows);
      picker.keep(i / rows, i % rows, position, position >= 0);
    }
  });
}

struct VerifyWithNoise : Noisy {
  Tensor tokens = get("tokens");      // [B,N]
  Tensor parents = get("parents");    // [N] or [B,N]
  Tensor position = get("position");  // [B]
  int64_t max_depth = integer("max_depth"), max_children = integer("max_children");
  Tensor out = get("out");  // packed as a Verdict

  DraftTree tree(int64_t b) const {
    DraftTree read(tokens[b], parents.ndim == 2 ? parents[b] : parents, target.lo, target.width,
                   max_depth, max_children);
    if (!target.filters(b).valid || position.integer(b) < 0) read.status = kBadParameter;
    return read;
  }

  uint64_t position_after(const DraftTree& tree, int64_t b, int node) const {
    return uint64_t(position.integer(b)) + tree.depth[node];
  }

  // `best(tree, node)` is the token that follows a node, or -1.
  template <class Best>
  void walk(int64_t b, const Best& best) const {
    const DraftTree drafts = tree(b);
    Walk walk;
    for (int node = 0; drafts.status == kOk && node < drafts.nodes; ++node) {
      if (node && (drafts.parent[node] != walk.end || drafts.column[node] != walk.fresh)) continue;
      const int token = best(drafts, node);
      walk = {token >= 0, node, token - target.lo};
    }
    drafts.write(out.pointer<int64_t>(), tokens.size(0), b, drafts.status, walk);
  }
};

void verify_with_noise(const VerifyWithNoise& a) {
  const int64_t batch = a.tokens.size(0), nodes = a.tokens.size(1);
  if (!a.top_tokens) {  // then only the rows on the path are read
    return parallel_for(batch, row_work(a.target), [&](int64_t begin, int64_t end) {
      Picker picker(a);
      for (int64_t b = begin; b < end; ++b) {
        a.walk(b, [&](const DraftTree& tree, int node) {
          int64_t token;
          float score;
          picker.pick(b, node, a.position_after(tree, b, node), 1, &token, &score);
          return token;
        });
      }
    });
  }
  parallel_for(batch * nodes, row_work(a.target), [&](int64_t begin, int64_t end) {
    Picker picker(a);
    for (int64_t b = begin / nodes; b * nodes < end; ++b) {
      const DraftTree tree = a.tree(b);
      const int last = std::min(end - b * nodes, nodes);
      for (int node = std::max<int64_t>(begin - b * nodes, 0); node < last; ++node) {
        const bool live = tree.status == kOk && tree.depth[node] >= 0;
        picker.keep(b, node, a.position_after(tree, b, node), live);
      }
    }
  });
  for (int64_t b = 0; b < batch; ++b)
    a.walk(b, [&](const DraftTree&, int node) { return a.top_tokens.integer(b, node); });
}

LANTERN_OPERATION(noisy_top_k);
LANTERN_OPERATION(verify_with_noise);

}  // namespace
}  // namespace lantern
