// Tree attention whose bits depend only on what a query sees, and not on where that lies.
//
// A query's keys are put in the order of their positions: the prefix, then its ancestors. Every
// score is the same dot product, the maximum is exact, and weights and values are summed by
// position. So a node gets what plain decoding would, in any tree, batch, padding or paging.
//
// The queries that share a key head are its "rows". They take turns at a run of positions while it
// is in the CPU's cache.
#include <cfloat>
#include <vector>

#include "product.h"
#include "slots.h"

namespace lantern {
namespace {

constexpr int kRows = 32;  // in a task
constexpr int kRun = 32;   // positions in one running sum: long ones err more than PyTorch's
constexpr int kKeys = 8;   // scored at once
constexpr int kMaxWidth = 256;

struct TreeAttention : Named {
  Tensor q = get("q");                  // [B,H,M,D]
  Tensor k = get("k");                  // [B,Hkv,S,D], or [pages,Hkv,size,D]
  Tensor v = get("v");                  // the same
  Tensor ancestors = get("ancestors");  // [B,N,words]
  Tensor prefix = get("prefix");        // [B]
  Tensor start = get("start");          // [B]
  Tensor pages = get("pages");          // [B,pages a request] or None
  Tensor out = get("out");              // [B,M,H,D]
  float scale = real("scale");
  int width = q.size(3);
  int nodes = ancestors.size(1);
  int queries = q.size(2);
  int64_t group = q.size(1) / k.size(1);
};

// Up to kRows rows of one key head, in the order of their nodes.
struct Task {
  const TreeAttention& a;
  int64_t request;
  int64_t head;
  int64_t first;
  int rows;
  int64_t root = a.prefix.integer(request);
  int64_t start = std::max<int64_t>(a.start.integer(request), 0);
  Slots slots{a.k, a.pages, request};

  int query(int row) const { return (first + row) / a.group; }
  int node(int row) const { return a.nodes - a.queries + query(row); }
  int64_t query_head(int row) const { return head * a.group + (first + row) % a.group; }
  Tensor out(int row) const { return a.out[request][query(row)][query_head(row)]; }

  bool fits() const {
    return root >= 0 && root <= slots.count() - a.nodes && slots.mapped(start, root + a.nodes);
  }
};

// Prefetches entries evenly over some other work, from four places in turn: a core reads four
// streams faster than one.
struct Lookahead {
  const char* const* addresses;
  int count;
  int64_t offset;  // from each address, in bytes
  int64_t bytes;   // in an entry
  int rows;        // the steps of work for each entry
  int credit = 0;
  int next = 0;

  void advance(int steps) {
    const int quarter = (count + 3) / 4;
    for (credit += steps; credit >= rows && next < 4 * quarter; credit -= rows, ++next) {
      const char* entry = addresses[std::min(next % 4 * quarter + next / 4, count - 1)] + offset;
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(entry + byte, 0, 2);
    }
  }
};

// The keys or the values of a task, numbered from its first visible slot.
class Entries {
 public:
  explicit Entries(const Tensor& cache)
      : cache_(cache),
        width_(cache.size(3)),
        step_(round_up(width_)),
        in_place_(cache.dtype == kFloat32 && cache.stride(3) == 1 && width_ == step_),
        copies_(in_place_ ? 0 : kRun * step_) {
    if (!in_place_) std::fill_n(copies_.data(), kRun * step_, 0.0f);
  }

  void locate(const Task& task, int64_t slot, int count) {
    addresses_.resize(count);
    const Slots slots(cache_, task.a.pages, task.request);
    slots.locate(cache_.address(0, task.head), slot, count, addresses_.data());
  }

  // Points `run` at `count` entries as fp32, padded with zeros to whole vectors. Entry i is number
  // `index(i)`. The pointers hold until the next call, and the last repeats up to kRun.
  template <class Index>
  void fetch(const Index& index, int count, const float** run) const {
    if (in_place_) {
      for (int i = 0; i < count; ++i) run[i] = reinterpret_cast<const float*>(addresses_[index(i)]);
    } else {
      with_float_type(cache_.dtype, [&](auto type) {
        const int64_t stride = cache_.stride(3);
        const int64_t width = width_;
        for (int i = 0; i < count; ++i) {
          const auto* entry = reinterpret_cast<const decltype(type)*>(addresses_[index(i)]);
          convert(copies_ + i * step_, 1, entry, stride, width);
          run[i] = copies_ + i * step_;
        }
      });
    }
    std::fill(run + count, run + kRun, run[count - 1]);
  }

  // Of the same slots, `heads` heads further on.
  Lookahead lookahead(int64_t heads, int rows) const {
    const int item = cache_.item_size();
    const int count = cache_.stride(3) == 1 ? addresses_.size() : 0;
    return {addresses_.data(), count, heads * cache_.stride(1) * item, width_ * item, rows};
  }

 private:
  const Tensor& cache_;
  const int width_;
  const int step_;
  const bool in_place_;
  const Buffer<float> copies_;
  std::vector<const char*> addresses_;
};

// The entries that a row sees, by position. The first `unbroken` are entries 0, 1, 2, ...
struct View {
  int unbroken;
  int count;
  int rest[kMaxNodes];

  void find(const Task& task, int row) {
    const int node = task.node(row);
    const int64_t skipped = task.start - task.root;  // if positive, the nodes before `start`
    unbroken = std::max<int64_t>(-skipped, 0);
    count = unbroken;
    for (int word = 0; word <= node / 32; ++word) {
      uint32_t bits = *task.a.ancestors.pointer<int32_t>(task.request, node, word);
      for (; bits; bits &= bits - 1) {
        const int ancestor = 32 * word + __builtin_ctz(bits);
        if (ancestor >= skipped && ancestor < node) add(ancestor - skipped);
      }
    }
    add(node - skipped);
  }

  void add(int entry) {
    if (entry == count) {
      ++unbroken;
    } else {
      rest[count - unbroken] = entry;
    }
    ++count;
  }

  int entry(int position) const {
    return position < unbroken ? position : rest[position - unbroken];
  }

  // Its positions before this are in runs that it shares with other rows.
  int shared() const { return unbroken == count ? count : unbroken / kRun * kRun; }
};

// The dot products of a query with kKeys keys.
inline void score(const float* query, const float* const* keys, int step, float* out) {
  Floats dots[kKeys] = {};
  for (int64_t d = 0; d < step; d += kLanes) {
#pragma GCC unroll 8
    for (int i = 0; i < kKeys; ++i) dots[i] = fma(load(query + d), load(keys[i] + d), dots[i]);
  }
#pragma GCC unroll 2
  for (int i = 0; i < kKeys; i += 4) store_totals(out + i, dots + i);
}

// Turns scores into weights, and returns their sum.
float exponentiate(float* scores, int count) {
  store(scores + count, splat(-kInfinity));
  Floats tops = splat(-FLT_MAX);
  for (int i = 0; i < count; i += kLanes) tops = max(load(scores + i), tops);
  const float peak = max_of(tops);
  Floats total = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum_of(total);
}

// Adds a run's weighted values to `sums`, from column `d` on, `wide` vectors at a time.
template <int wide = 8>
void add_values(const float* weights, const float* const* values, int count, int step, float* sums,
                Lookahead& ahead, int64_t d = 0) {
  for (; d + wide * kLanes <= step; d += wide * kLanes) {
    Floats run[wide] = {};
    for (int first = 0; first < count; first += kKeys) {
      if (d == 0) ahead.advance(kKeys);
      for (int i = first; i < std::min(first + kKeys, count); ++i) {
        const float* const value = values[i] + d;
#pragma GCC unroll 8
        for (int j = 0; j < wide; ++j)
          run[j] = fma(splat(weights[i]), load(value + j * kLanes), run[j]);
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < wide; ++j)
      store(sums + d + j * kLanes, load(sums + d + j * kLanes) + run[j]);
  }
  if constexpr (wide > 1) add_values<wide / 2>(weights, values, count, step, sums, ahead, d);
}

// One thread's scratch.
class Attender {
 public:
  explicit Attender(const TreeAttention& a)
      : width_(a.width),
        step_(round_up(width_)),
        keys_(a.k),
        values_(a.v),
        queries_(kRows * step_),
        sums_(kRows * step_) {}

  void run(Task task) {
    // A node before `start` sees itself alone, and no other node may touch its slot.
    const bool fits = task.fits();
    for (; task.rows && (!fits || task.root + task.node(0) < task.start);
         ++task.first, --task.rows) {
      const int64_t slot = fits ? task.root + task.node(0) : 0;
      const float* value[kRun] = {sums_};
      if (fits && task.slots.mapped(slot, slot + 1)) {
        values_.locate(task, slot, 1);
        values_.fetch([](int) { return 0; }, 1, value);
      } else {
        std::fill_n(sums_.data(), width_, kNaN);
      }
      task.out(0).write(value[0], width_);
    }
    if (task.rows) attend(task);
  }

 private:
  void attend(const Task& task) {
    const int rows = task.rows;
    const int entries = task.root + task.node(rows - 1) + 1 - task.start;
    keys_.locate(task, task.start, entries);
    values_.locate(task, task.start, entries);
    for (int r = 0; r < rows; ++r) {
      float* const query = queries_ + r * step_;
      store(query + step_ - kLanes, Floats{});
      task.a.q[task.request][task.query_head(r)][task.query(r)].read(query, width_);
      for (int d = 0; d < width_; ++d) query[d] *= task.a.scale;
      views_[r].find(task, r);
    }
    const int64_t apart = round_up(entries, kRun) + kLanes;
    if (scores_.size() < size_t(rows * apart)) scores_.resize(rows * apart);
    const auto scores = [&](int r) { return scores_.data() + r * apart; };

    // The values come from memory while the keys are scored, and then the next head's keys do.
    Lookahead ahead = values_.lookahead(0, rows);
    for_each_run(keys_, rows, [&](int r, int position, int count, const float* const* keys) {
      for (int i = 0; i < count; i += kKeys) {
        ahead.advance(kKeys);
        score(queries_ + r * step_, keys + i, step_, scores(r) + position + i);
      }
    });
    float totals[kRows];
    for (int r = 0; r < rows; ++r) totals[r] = exponentiate(scores(r), views_[r].count);
    std::fill_n(sums_.data(), rows * step_, 0.0f);
    ahead = keys_.lookahead(task.head + 1 < task.a.k.size(1), rows);
    for_each_run(values_, rows, [&](int r, int position, int count, const float* const* values) {
      add_values(scores(r) + position, values, count, step_, sums_ + r * step_, ahead);
    });
    for (int r = 0; r < rows; ++r) {
      float* const sums = sums_ + r * step_;
      for (int d = 0; d < step_; d += kLanes) store(sums + d, load(sums + d) / totals[r]);
      task.out(r).write(sums, width_);
    }
  }

  // Calls `body(row, position, count, entries)` for each run of each row, a row's runs in order.
  template <class Body>
  void for_each_run(const Entries& entries, int rows, const Body& body) const {
    const float* run[kRun];
    int longest = 0;
    for (int r = 0; r < rows; ++r) longest = std::max(longest, views_[r].shared());
    for (int position = 0; position < longest; position += kRun) {
      entries.fetch([=](int i) { return position + i; }, std::min(kRun, longest - position), run);
      for (int r = 0; r < rows; ++r) {
        const int count = std::min(kRun, views_[r].shared() - position);
        if (count > 0) body(r, position, count, run);
      }
    }
    for (int r = 0; r < rows; ++r) {
      const View& view = views_[r];
      for (int position = view.shared(); position < view.count; position += kRun) {
        const int count = std::min(kRun, view.count - position);
        entries.fetch([&](int i) { return view.entry(position + i); }, count, run);
        body(r, position, count, run);
      }
    }
  }

  const int width_;
  const int step_;
  Entries keys_;
  Entries values_;
  const Buffer<float> queries_;  // [kRows,step_]
  const Buffer<float> sums_;     // the same
  std::vector<float> scores_;    // [rows,positions]
  View views_[kRows];
};

void tree_attention(const TreeAttention& a) {
  require(a.width <= kMaxWidth && a.nodes <= kMaxNodes, "the head or the tree is too large");
  const int64_t heads = a.k.size(1);
  const int64_t rows = a.queries * a.group;
  const int64_t parts = (rows + kRows - 1) / kRows;
  const int64_t slots = Slots(a.k, a.pages, 0).count();
  const int64_t work = slots * a.width * (1 + std::min<int64_t>(rows, kRows)) / 8;
  parallel_for(a.q.size(0) * heads * parts, work, [&](int64_t begin, int64_t end) {
    Attender attender(a);
    for (int64_t at = begin; at < end; ++at) {
      const int64_t first = at % parts * kRows;
      const int count = std::min<int64_t>(kRows, rows - first);
      attender.run({a, at / parts / heads, at / parts % heads, first, count});
    }
  });
}

LANTERN_OPERATION(tree_attention);

}  // namespace
}  // namespace lantern
