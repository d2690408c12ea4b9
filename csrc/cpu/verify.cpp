// Verification. A thread takes a request, and reads only the rows on its path.
#include "drafts.h"
#include "residual.h"

namespace lantern {
namespace {

struct Verify : Named {
  Target target = *this;
  Pooling pooling{*this, target.lo, target.width};
  Tensor tokens = get("tokens"), uniforms = get("uniforms");  // [B,N]
  Tensor parents = get("parents");                            // [N] or [B,N]
  Tensor probs = get("probs");                                // [B,N,V]
  bool from_logits = integer("from_logits");                  // `probs` holds the drafter's logits
  int64_t max_depth = integer("max_depth"), max_children = integer("max_children");
  Tensor out = get("out");      // packed as a Verdict
  Tensor spent = get("spent");  // [B,N], contiguous; BoundedTV only
};

// One node's outcome when sampling.
struct Decision {
  int child = 0;  // the root, if none passed
  bool relaxed = false;
  float spent = 0;
};

class Verifier {
 public:
  explicit Verifier(const Verify& a)
      : a_(a),
        row_(a.target.width),
        residual_(row_, a.pooling),
        drafter_(a.probs ? a.target.width : 0) {}

  void run(int64_t request) {
    b_ = request, filters_ = a_.target.filters(b_);
    const Tensor parents = a_.parents.ndim == 2 ? a_.parents[b_] : a_.parents;
    const DraftTree tree(a_.tokens[b_], parents, a_.target.lo, a_.target.width, a_.max_depth,
                         a_.max_children);
    bool valid = filters_.valid && a_.pooling.valid(b_);
    for (int node = 0; a_.uniforms && node < tree.nodes; ++node)
      valid &= uniform(node) >= 0 && uniform(node) < 1;
    const Status fault = valid ? tree.status : kBadParameter;

    Walk walk;
    if (fault == kOk) walk = filters_.greedy ? walk_greedily(tree) : walk_sampling(tree);
    tree.write(a_.out.pointer<int64_t>(), a_.tokens.size(0), b_, fault, walk);
    const int judged = walk.sound && !filters_.greedy ? tree.depth[walk.end] + 1 : 0;
    for (int i = 0; a_.spent && i < tree.nodes; ++i)
      *a_.spent.pointer<float>(b_, i) = i < judged ? spent_[i] : 0;
  }

 private:
  float uniform(int node) const { return *a_.uniforms.pointer<float>(b_, node); }

  void prefetch(const DraftTree& tree, int sibling) const {
    if (sibling < siblings_) a_.pooling.prefetch(tree.column[children_[sibling]]);
  }

  // Reads a node's children and its row. False if the row is BAD_LOGITS.
  bool visit(const DraftTree& tree, int node) {
    siblings_ = tree.children_of(node, children_);
    prefetch(tree, 0);
    return row_.guide(a_.target, b_, node, filters_);
  }

  // A softmax, less its division. A row that has none gives NaN.
  void weigh_drafter(const Tensor& logits) {
    float* const z = drafter_.weights();
    logits.read(z, row_.width, a_.target.lo);
    store(z + row_.width, splat(-kInfinity));
    Floats peaks = splat(-kInfinity);
    for (int i = 0; i < row_.width; i += kLanes) peaks = max(peaks, load(z + i));
    drafter_.fill(row_.width, [z, peak = max_of(peaks)](int i) {
      const Floats below = load(z + i) - peak;
      return below <= 0.0f ? exp(below) : splat(kNaN);
    });
  }

  bool read_drafter(int node) {
    if (a_.from_logits) {
      weigh_drafter(a_.probs[b_][node]);
    } else {
      drafter_.fill(a_.probs[b_][node], a_.target.lo, row_.width,
                    [](Floats q) { return ((q >= 0.0f) & (q < kInfinity)) ? q : splat(kNaN); });
    }
    return !__builtin_isnan(drafter_.total());
  }

  Decision test_children(const DraftTree& tree) {
    const bool bounded = a_.pooling.kind == kBoundedTV;
    Decision decision;
    double reach = 1, spent = 0;
    for (int i = 0; i < siblings_; ++i) {
      const int child = children_[i], x = tree.column[child];
      if (a_.probs && drafter_[x] == 0) continue;
      const double own = residual_.at(x), d = a_.probs ? drafter_[x] / drafter_.total() : 1;
      const float u = uniform(child), exact = own > 0 ? std::min(1.0, own / d) : 0;
      if (u < exact && !bounded) return {child};

      double budget = a_.pooling.budget(b_, own);
      if (bounded) budget = d * std::max(budget - spent, 0.0) / std::max(reach, 1e-30);
      prefetch(tree, i + 1);
      const double mass = residual_.pool(x, budget, bounded ? kInfinity : u * d - own);
      const float accept = mass > 0 ? std::min(1.0, (own + mass) / d) : exact;
      if (u < accept && !decision.child) decision = {child, u >= exact};
      spent += reach * (accept - exact), reach *= 1 - accept;
      // BoundedTV goes on past the accepted child, to learn what all the siblings spend.
      if (decision.child && (!bounded || reach == 0 || i + 1 == siblings_)) break;

      if (a_.probs) {
        residual_.reject(drafter_, !bounded);
        drafter_.remove(x);
      } else {
        residual_.reject(x);
      }
    }
    decision.spent = spent;
    return decision;
  }

  Walk walk_sampling(const DraftTree& tree) {
    for (int node = 0, relaxed = 0;;) {
      if (!visit(tree, node) || (a_.probs && siblings_ && !read_drafter(node))) return {};
      residual_.start(filters_);
      const Decision decision = test_children(tree);
      spent_[tree.depth[node]] = decision.spent;
      if (!decision.child) return {true, node, residual_.draw(uniform(0)), relaxed};
      node = decision.child, relaxed += decision.relaxed;
    }
  }

  // Several siblings can pass, and the deepest path wins.
  Walk walk_greedily(const DraftTree& tree) {
    int relaxed[kMaxNodes];  // on the path to each node, or -1 where that path does not pass
    std::fill_n(relaxed, tree.nodes, -1), relaxed[0] = 0;
    Walk walk;
    for (int node = 0; node < tree.nodes; ++node) {
      if (relaxed[node] < 0) continue;
      if (!visit(tree, node)) return {};
      const int best = row_.argmax();
      if (!node || tree.depth[node] > tree.depth[walk.end])
        walk = {true, node, best, relaxed[node]};
      bool weighed = false;  // the exact rule needs no softmax
      for (int i = 0; i < siblings_; ++i) {
        const int child = children_[i], x = tree.column[child];
        if (x == best) relaxed[child] = relaxed[node];
        if (x == best || !a_.pooling.lists(x)) continue;
        if (!weighed) residual_.start(filters_), weighed = true;
        const double own = residual_.at(x), most = residual_.at(best);
        const double budget = a_.pooling.budget(b_, own);
        if (own + budget < most - 1e-6) continue;
        prefetch(tree, i + 1);
        const double mass = residual_.pool(x, budget, most - own);
        if (mass > 0 && float(own + mass) >= float(most)) relaxed[child] = relaxed[node] + 1;
      }
    }
    return walk;
  }

  const Verify& a_;
  Row row_;
  Residual residual_;
  Urn drafter_;  // q, less the siblings already tested
  int64_t b_ = 0;
  Filters filters_;
  int children_[kMaxNodes], siblings_ = 0;
  float spent_[kMaxNodes];  // by depth
};

void verify(const Verify& a) {
  parallel_for(a.tokens.size(0), 1024 + 4 * a.target.width, [&](int64_t begin, int64_t end) {
    Verifier verifier(a);
    for (int64_t request = begin; request < end; ++request) verifier.run(request);
  });
}

LANTERN_OPERATION(verify);

}  // namespace
}  // namespace lantern
