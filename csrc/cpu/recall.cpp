// Growing a tree of drafts from what earlier passes scored. lantern_kernels/reference/recall.py
// explains the memory and the constants.
#include <cmath>

#include "runtime/operation.h"

namespace lantern {
namespace {

constexpr int kChoices = 8, kKey = 8, kStanding = kKey - 1, kMaxEntries = 1024;
constexpr int kWeights[] = {20, 5, 2, 3, 10, 3}, kWorst = 43;
constexpr int kUnit = 64, kCopyCost = 147, kMostCost = 2047, kNone = 1 << 30;
constexpr float kDistrust = 75;

struct WithMemory : Named {
  Tensor keys = get("keys");                                // [B,kKey,E]
  Tensor choices = get("choices"), scores = get("scores");  // [B,E,kChoices]
  int entries = keys.size(2), ring = entries / 4 * 3;
  Tensor fields = get("fields");  // [kKey + 3,B,N]
  int nodes = fields.size(2);

  void check() const {
    require(4 * nodes <= entries && entries <= kMaxEntries && entries % 16 == 0,
            "the memory does not fit this many nodes");
  }
};

struct GrowTree : WithMemory {
  Tensor image = get("image"), count = get("count"), forced = get("forced");
  int length = integer("length"), row = integer("row"), spine = integer("spine");
  Tensor trust = get("trust");  // [B,N]
};

float trust_in(int mismatch) { return 1 - std::min(mismatch, kWorst) / kDistrust; }

struct Node {
  int32_t key[kKey];  // the position, then the node's own token
  int source;         // that its children get
  int32_t choices[kChoices];
};

// Entries as mismatch << 18 | depth << 10 | entry.
struct Found {
  int nearest = kNone, of_target = kNone;
};

class Grower {
 public:
  Grower(const GrowTree& a, int64_t request)
      : a_(a), b_(request), count_(std::clamp<int64_t>(a.count.integer(request), 1, a.length)) {}

  void run() {
    add(0,
        {{count_, committed(count_ - 1), committed(count_ - 2), committed(count_ - 3)}, a_.entries},
        -1, 0);
    int node = 1;
    for (; node < a_.nodes; ++node) {
      int best = frontier_[(node - 1) * kChoices];
      if (node > a_.spine || best == kNone) best = cheapest(node * kChoices);
      if (best == kNone) break;
      const int cell = best & 2047;
      const Node& parent = nodes_[cell / kChoices];
      frontier_[cell] = kNone;
      add(node,
          {{parent.key[0] + 1, parent.choices[cell % kChoices], parent.key[1], parent.key[2]},
           parent.source},
          cell / kChoices, best >> 11);
    }
    for (; node < a_.nodes; ++node) {
      for (int field = 0; field < kKey + 3; ++field) out(field, node) = field <= kKey ? -1 : 0;
      *a_.trust.pointer<float>(b_, node) = 0;
    }
  }

 private:
  int64_t& out(int field, int node) const { return *a_.fields.pointer<int64_t>(field, b_, node); }
  int32_t committed(int position) const {
    return position >= 0 ? a_.image.integer(b_, position) : -1;
  }

  int cheapest(int cells) const {
    int best = kNone;
    for (int cell = 0; cell < cells; ++cell) best = std::min(best, frontier_[cell]);
    return best;
  }

  Found lookup(const int32_t* key) const {
    const int32_t* keys = a_.keys.pointer<int32_t>(b_);
    const int entries = a_.entries;
    Found found;
    const auto consider = [&](int entry) {
      int standing = keys[kStanding * entries + entry] & 0xffff;
      for (int field = 1; field < kStanding; ++field)
        standing += (keys[field * entries + entry] != key[field]) * (kWeights[field - 1] << 8);
      const int rank = standing << 10 | entry;
      found.nearest = std::min(found.nearest, rank);
      if (entry < a_.ring) found.of_target = std::min(found.of_target, rank);
    };
    for (int first = 0; first < entries; first += kLanes)
      for (unsigned bits = bits_of(load(keys + first) == key[0]); bits; bits &= bits - 1)
        consider(first + __builtin_ctz(bits));
    return found;
  }

  // The tokens and costs of the children that an entry offers.
  void recall(int found, int32_t* choices, int* costs) const {
    const int entry = found & 1023, mismatch = found >> 18;
    std::copy_n(a_.choices.pointer<int32_t>(b_, entry), kChoices, choices);
    const float* scores = a_.scores.pointer<float>(b_, entry);
    const float spread = 0.2f + std::sqrt(float(mismatch) / kWeights[0]);
    float gaps[kChoices], total = 0;
    for (int i = 0; i < kChoices; ++i) {
      gaps[i] = choices[i] >= 0 ? (scores[0] - scores[i]) / spread : kInfinity;
      total += std::exp(-gaps[i]);
    }
    const float shared = std::log(total / trust_in(mismatch));
    for (int i = 0; i < kChoices; ++i) {
      const float cost = kUnit * (gaps[i] + shared);
      costs[i] = cost < kMostCost ? std::max(cost, 0.0f) : kMostCost;
    }
  }

  // `start` has the position, the three left tokens and the node's own source.
  void add(int index, const Node& start, int parent, int cost) {
    Node& node = nodes_[index] = start;
    int32_t* const key = node.key;
    const int position = key[0];
    for (int i = 0; i < 3; ++i) {  // the spine stands in for any drafts in the row above
      const int at = position - a_.row + 1 - i, ahead = at - count_ + 1;
      key[4 + i] = ahead <= 0 ? committed(at) : ahead <= index ? nodes_[ahead].key[1] : -1;
    }
    const Found found = lookup(key);
    const int mismatch = std::min(found.of_target >> 18, kWorst);
    key[kStanding] = (mismatch * 5 >> 3 << 8) + position - count_;
    for (int field = 0; field < kKey; ++field) out(field, index) = key[field];
    out(kKey, index) = parent, out(kKey + 1, index) = node.source;
    out(kKey + 2, index) = found.of_target & 1023;
    *a_.trust.pointer<float>(b_, index) = found.of_target < kNone ? trust_in(mismatch) : 0;
    if (found.nearest < kNone) node.source = found.nearest & 1023;

    int costs[kChoices] = {};
    std::fill_n(node.choices, kChoices, -1);
    if (position < a_.length - 1) choose(node, found.nearest, costs);
    for (int i = 0, cell = index * kChoices; i < kChoices; ++i, ++cell)
      frontier_[cell] = node.choices[i] >= 0 ? (cost + costs[i]) << 11 | cell : kNone;
  }

  void choose(Node& node, int found, int* costs) const {
    const int position = node.key[0], left = node.key[1], above = node.key[5];
    if (a_.forced && a_.forced.integer(position) >= 0) {
      node.choices[0] = a_.forced.integer(position);
    } else if (found < kNone) {
      recall(found, node.choices, costs);
    } else {
      node.choices[0] = above >= 0 ? above : left, costs[0] = kCopyCost;
    }
  }

  const GrowTree& a_;
  const int64_t b_;
  const int32_t count_;
  Node nodes_[kMaxNodes];
  int frontier_[kMaxNodes * kChoices];  // path cost << 11 | cell, for each node's choices
};

void grow_tree(const GrowTree& a) {
  a.check();
  parallel_for(a.count.size(0), a.nodes * a.entries, [&](int64_t begin, int64_t end) {
    for (int64_t request = begin; request < end; ++request) Grower(a, request).run();
  });
}

struct Remember : WithMemory {
  Tensor top_tokens = get("top_tokens"), top_scores = get("top_scores");  // [B,N,kChoices]
  Tensor steps = get("steps");                                            // [B]; None for guesses
  Tensor out = get("out");                                                // [B,N]
};

void remember(const Remember& a) {
  a.check();
  for (int64_t b = 0; b < a.out.size(0); ++b) {
    const int first = a.steps ? (a.steps.integer(b) & 0xfffff) * a.nodes : 0;
    for (int node = 0; node < a.nodes; ++node) {
      const int entry = a.steps ? (first + node) % a.ring : a.ring + node;
      const auto key = [&](int field) { return a.keys.pointer<int32_t>(b, field, entry); };
      for (int field = 0; field < kKey; ++field) *key(field) = a.fields.integer(field, b, node);
      if (a.top_tokens.integer(b, node) < 0) *key(0) = -1;
      if (a.steps) *key(kStanding) &= 255;
      for (int i = 0; i < kChoices; ++i) {
        *a.choices.pointer<int32_t>(b, entry, i) = a.top_tokens.integer(b, node, i);
        *a.scores.pointer<float>(b, entry, i) = *a.top_scores.pointer<float>(b, node, i);
      }
      *a.out.pointer<int64_t>(b, node) = entry;
    }
  }
}

LANTERN_OPERATION(grow_tree);
LANTERN_OPERATION(remember);

}  // namespace
}  // namespace lantern
