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

constexpr int kMostKept = 32;

// A value that k of the `values` reach, or -inf: the k-th among the maxima of 32 interleaved parts.
// The values must be followed by -inf up to a multiple of 32.
float reached_by(int k, const float* values, int count) {
  constexpr int kVectors = kMostKept / kLanes;
  Floats maxima[kVectors];
  std::fill_n(maxima, kVectors, splat(-kInfinity));
  for (int i = 0; i < count; i += kMostKept)
    for (int j = 0; j < kVectors; ++j) maxima[j] = max(load(values + i + j * kLanes), maxima[j]);
  Floats found = splat(-kInfinity);
  for (const Floats mine : maxima) {
    Ints reach = {};
    for (const Floats others : maxima)
      for (int lane = 0; lane < kLanes; ++lane) reach -= others[lane] >= mine;
    found = max(reach >= k ? mine : found, found);
  }
  return max_of(found);
}

// One thread's workspace. Noise is expensive, and few tokens can win. So every survivor gets only a
// ceiling on its score, and those with the highest ceilings get their scores.
class Picker {
 public:
  explicit Picker(const Noisy& a)
      : a_(a),
        row_(a.target.width),
        ceilings_(a.target.width + kMostKept),
        noise_(a.target.width),
        candidates_(a.target.width + kCipherLanes) {}

  // Writes a row's k best tokens and their scores.
  void pick(int64_t request, int64_t row, uint64_t position, int k, int64_t* tokens,
            float* scores) {
    const Filters filters = a_.target.filters(request);
    const bool sound = filters.valid && row_.guide(a_.target, request, row, filters);
    std::fill_n(tokens, k, -1);
    std::fill_n(scores, k, sound ? -kInfinity : kNaN);
    if (!sound) return;
    row_.filter(filters);
    const NoiseRow source(a_.seeds.integer(request), position);
    const NoiseRow* noise = filters.greedy ? nullptr : &source;
    const float rate = std::min(1 / filters.temperature, FLT_MAX);
    fill_ceilings(noise, rate);

    // The k-th score among the first candidates says which others still have a chance.
    const float bar = reached_by(k, ceilings_, row_.count);
    const int candidates = list_candidates(bar);
    rank(candidates, noise, rate, k, tokens, scores);
    if (scores[k - 1] >= bar) return;
    const int more = list_candidates(scores[k - 1]);
    if (more > candidates) rank(more, noise, rate, k, tokens, scores);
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
  // Rounding is monotonic, so a ceiling on the noise gives one on the score.
  void fill_ceilings(const NoiseRow* noise, float rate) {
    float* const ceilings = ceilings_;
    const float* const values = row_.values;
    const float peak = row_.peak;
    const int count = row_.count;
    int32_t* const words = candidates_;
    if (noise) {
      for (int i = 0; i < count; i += kLanes) store(words + i, row_.columns_from(i));
      std::fill_n(words + count, kCipherLanes, 0);
      noise->encrypt(words, a_.target.lo, count);
    }
    for (int i = 0; i < count; i += kLanes) {
      const Floats scaled = (load(values + i) - peak) * rate;
      store(ceilings + i, noise ? scaled + NoiseRow::ceiling(load(words + i)) : scaled);
    }
    std::fill_n(ceilings + count, kMostKept, -kInfinity);
  }

  // Lists the survivors whose ceiling reaches `bar`, in order, and returns how many they are.
  int list_candidates(float bar) {
    const int count = keep_from(bar, ceilings_, nullptr, row_.count, noise_, candidates_);
    store(candidates_ + count, Ints{});
    return count;
  }

  void draw(const NoiseRow& source, int count) {
    float* const noise = noise_;
    const auto fill = [=](auto at) {
      for (int i = 0; i < count; i += kLanes) store(noise + i, at(i));
    };
    fill([&](int i) {
      const Ints survivors = load(candidates_ + i);
      return source.uniform((row_.columns ? gather(row_.columns, survivors) : survivors) +
                            a_.target.lo);
    });
    fill([=](int i) { return NoiseRow::exponential(load(noise + i)); });
    fill([=](int i) { return NoiseRow::gumbel(load(noise + i)); });
  }

  // Writes the k best candidates. Their columns ascend, so a tie stays with the lowest.
  void rank(int count, const NoiseRow* noise, float rate, int k, int64_t* tokens, float* scores) {
    if (noise) draw(*noise, count);
    std::fill_n(scores, k, -kInfinity);
    for (int i = 0; i < count; ++i) {
      const int survivor = candidates_[i];
      float score = (row_.values[survivor] - row_.peak) * rate;
      if (noise) score += noise_[i];
      if (score <= scores[k - 1]) continue;
      int place = k - 1;
      for (; place > 0 && score > scores[place - 1]; --place) {
        scores[place] = scores[place - 1];
        tokens[place] = tokens[place - 1];
      }
      scores[place] = score;
      tokens[place] = a_.target.lo + row_.column(survivor);
    }
  }

  const Noisy& a_;
  Row row_;
  Buffer<float> ceilings_;      // of the survivors' scores
  Buffer<float> noise_;         // of the candidates
  Buffer<int32_t> candidates_;  // indices among the survivors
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
