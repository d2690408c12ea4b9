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

// Brings the next task's keys and values into the CPU's cache, evenly over this task's arithmetic.
// It reads the halves of both at once: a core reads four streams half again as fast as one.
class Lookahead {
 public:
  Lookahead() = default;

  // `keys` is how many keys and values this task's rows go through in all.
  Lookahead(const Task& next, int64_t keys) {
    const TreeAttention& a = next.a;
    const auto dense = [&](const Tensor& x) { return x.stride(3) == 1 && x.stride(2) == a.width; };
    if (next.first || a.pages || !dense(a.k) || !dense(a.v) || !next.fits()) return;
    const int64_t slots = next.root + a.nodes - next.start;
    if (slots <= 0) return;
    keys_ = a.k.address(next.request, next.head, next.start);
    values_ = a.v.address(next.request, next.head, next.start);
    half_ = slots * a.width * a.k.item_size() / 2;
    pace_ = half_ * kKeys / keys + 1;
  }

  // After every kKeys keys or values.
  void advance() {
    due_ = std::min(due_ + pace_, half_);
    int64_t done = done_;
    for (; done < due_; done += 64) {
      for (const char* line : {keys_, keys_ + half_, values_, values_ + half_}) {
        __builtin_prefetch(line + done + 512);
        // A CPU drops the prefetches that come faster than memory answers. A read waits instead.
        (void)*static_cast<const volatile char*>(line + done);
      }
    }
    done_ = done;
  }

 private:
  const char* keys_ = nullptr;
  const char* values_ = nullptr;
  // In bytes of one stream.
  int64_t half_ = 0;
  int64_t pace_ = 0;
  int64_t due_ = 0;
  int64_t done_ = 0;
};

// Up to kRun keys or values as fp32, padded with zeros to whole vectors. There is room to read up
// to a multiple of kKeys.
struct Run {
  const float* first;
  int64_t step;
};

// A cache of keys or values. A task's entries are numbered from its slot `start`.
class Entries {
 public:
  Entries(const Tensor& cache, const Tensor& pages)
      : cache_(cache),
        width_(cache.size(3)),
        step_(round_up(width_)),
        // Slots that are far apart would crowd a few sets of the CPU's cache.
        in_place_(cache.dtype == kFloat32 && !pages && cache.stride(3) == 1 && width_ == step_ &&
                  cache.stride(2) <= kMaxWidth),
        copies_(kRun * step_) {
    std::fill_n(copies_.data(), kRun * step_, 0.0f);
  }

  // Entries `first` to `first` + `count` - 1, then the `more` that `others` lists. The result holds
  // until the next call.
  Run fetch(const Task& task, int64_t first, int count, const int* others = nullptr,
            int more = 0) const {
    if (in_place_ && !more && count % kKeys == 0)
      return {cache_.pointer<float>(task.request, task.head, task.start + first), cache_.stride(2)};
    const char* entries[kRun];
    const char* const origin = cache_.address(0, task.head);
    const Slots slots(cache_, task.a.pages, task.request);
    slots.locate(origin, task.start + first, count, entries);
    for (int i = 0; i < more; ++i)
      entries[count + i] = origin + slots.offset(task.start + others[i]);
    with_float_type(cache_.dtype, [&, stride = cache_.stride(3), width = width_, step = step_,
                                   to = copies_.data()](auto type) {
      for (int i = 0; i < count + more; ++i)
        convert(to + i * step, 1, reinterpret_cast<const decltype(type)*>(entries[i]), stride,
                width);
    });
    return {copies_, step_};
  }

 private:
  const Tensor& cache_;
  const int64_t width_;
  const int64_t step_;
  const bool in_place_;
  const Buffer<float> copies_;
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

  // Its positions before this are in runs that it shares with other rows.
  int shared() const { return unbroken == count ? count : unbroken / kRun * kRun; }
};

// The dot products of a query with kKeys keys.
inline void score(const float* query, Run keys, int step, float* out) {
  Floats dots[kKeys] = {};
  for (const float* end = query + step; query < end; query += kLanes, keys.first += kLanes) {
#pragma GCC unroll 8
    for (int i = 0; i < kKeys; ++i)
      dots[i] = fma(load(query), load(keys.first + i * keys.step), dots[i]);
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
void add_values(const float* weights, Run values, int count, int step, float* sums,
                Lookahead& ahead, int d = 0) {
  for (; d + wide * kLanes <= step; d += wide * kLanes) {
    Floats run[wide] = {};
    const float* value = values.first + d;
    for (int i = 0; i < count; ++i, value += values.step) {
      if (d == 0 && i % kKeys == 0) ahead.advance();
#pragma GCC unroll 8
      for (int j = 0; j < wide; ++j)
        run[j] = fma(splat(weights[i]), load(value + j * kLanes), run[j]);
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
        keys_(a.k, a.pages),
        values_(a.v, a.pages),
        queries_(kRows * step_),
        sums_(kRows * step_) {}

  // `next` may be null.
  void run(Task task, const Task* next) {
    // A node before `start` sees itself alone, and no other node may touch its slot.
    const bool fits = task.fits();
    for (; task.rows && (!fits || task.root + task.node(0) < task.start);
         ++task.first, --task.rows) {
      const int64_t slot = fits ? task.root + task.node(0) : 0;
      const float* value = sums_;
      if (fits && task.slots.mapped(slot, slot + 1)) {
        value = values_.fetch(task, slot - task.start, 1).first;
      } else {
        std::fill_n(sums_.data(), width_, kNaN);
      }
      task.out(0).write(value, width_);
    }
    if (task.rows) attend(task, next);
  }

 private:
  void attend(const Task& task, const Task* next) {
    const int rows = task.rows;
    const int entries = task.root + task.node(rows - 1) + 1 - task.start;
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

    Lookahead ahead = next ? Lookahead(*next, int64_t{2} * rows * entries) : Lookahead();
    for_each_run(task, keys_, [&](int r, int position, int count, Run keys) {
      for (int i = 0; i < count; i += kKeys, keys.first += kKeys * keys.step) {
        ahead.advance();
        score(queries_ + r * step_, keys, step_, scores(r) + position + i);
      }
    });
    float totals[kRows];
    for (int r = 0; r < rows; ++r) totals[r] = exponentiate(scores(r), views_[r].count);
    std::fill_n(sums_.data(), rows * step_, 0.0f);
    for_each_run(task, values_, [&](int r, int position, int count, Run values) {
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
  void for_each_run(const Task& task, const Entries& entries, const Body& body) const {
    const int rows = task.rows;
    int longest = 0;
    for (int r = 0; r < rows; ++r) longest = std::max(longest, views_[r].shared());
    for (int position = 0; position < longest; position += kRun) {
      const Run run = entries.fetch(task, position, std::min(kRun, longest - position));
      for (int r = 0; r < rows; ++r) {
        const int count = std::min(kRun, views_[r].shared() - position);
        if (count > 0) body(r, position, count, run);
      }
    }
    for (int r = 0; r < rows; ++r) {
      const View& view = views_[r];
      for (int position = view.shared(); position < view.count; position += kRun) {
        const int count = std::min(kRun, view.count - position);
        const int unbroken = std::max(view.unbroken - position, 0);
        const int* others = view.rest + (position + unbroken - view.unbroken);
        body(r, position, count, entries.fetch(task, position, unbroken, others, count - unbroken));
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
    const auto task = [&](int64_t at) {
      const int64_t first = at % parts * kRows;
      const int count = std::min<int64_t>(kRows, rows - first);
      return Task{a, at / parts / heads, at / parts % heads, first, count};
    };
    for (int64_t at = begin; at + 1 < end; ++at) {
      const Task next = task(at + 1);
      attender.run(task(at), &next);
    }
    attender.run(task(end - 1), nullptr);
  });
}

LANTERN_OPERATION(tree_attention);

}  // namespace
}  // namespace lantern
