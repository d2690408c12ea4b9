// Tree attention whose bits depend only on what a query sees, and not on where that lies.
//
// A query's keys are put in the order of their positions: the prefix, then its ancestors. Every
// score is the same dot product, the maximum is exact, and weights and values are summed by
// position. So a node gets what plain decoding would, in any tree, batch, padding or paging.
//
// The queries that share a key head are its "rows". Two at a time, they take turns at a run of
// positions while it is in the CPU's cache.
#include "attention.h"

#include <cfloat>
#include <vector>

#include "product.h"

namespace lantern {
namespace {

// Rows of fp32 numbers, `step` apart.
struct Rows {
  float* first;
  int64_t step;

  float* operator[](int64_t i) const { return first + i * step; }
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, step}; }
};

// The dot products of one query or two with `count` keys.
template <int rows>
void score(Rows queries, Run keys, int count, Rows scores, Lookahead& ahead) {
  constexpr int wide = kSums / rows;
  for (int next = 0; next < count; next += wide) {
    const int first = std::max(std::min(next, count - wide), 0);  // the last may repeat some
    ahead.advance(kSums * queries.step / kLanes);
    Floats dots[kSums] = {};
    for (int64_t d = 0; d < queries.step; d += kLanes) {
#pragma GCC unroll 8
      for (int i = 0; i < wide; ++i) {
        const Floats key = in_register(load(keys[first + i] + d));
#pragma GCC unroll 2
        for (int r = 0; r < rows; ++r)
          dots[r * wide + i] = fma(load(queries[r] + d), key, dots[r * wide + i]);
      }
    }
    store_totals(scores[0] + first, rows == 1 ? scores[0] + first + 4 : scores[1] + first, dots);
  }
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

// Adds a run's weighted values to the `sums` of one row or two, from column `d` on, `wide` vectors
// at a time. `value(i)` is the run's value number i.
template <int rows, int wide = kSums / rows, class Value>
void add_values(Rows weights, const Value& value, int count, Rows sums, Lookahead& ahead,
                int d = 0) {
  constexpr int kStride = 8;  // values between two steps of the lookahead
  for (; d + wide * kLanes <= sums.step; d += wide * kLanes) {
    Floats run[rows][wide] = {};
    for (int i = 0; i < count; ++i) {
      if (i % kStride == 0) ahead.advance(kStride * rows * wide);
#pragma GCC unroll 8
      for (int j = 0; j < wide; ++j) {
        const Floats part = in_register(load(value(i) + d + j * kLanes));
#pragma GCC unroll 2
        for (int r = 0; r < rows; ++r) run[r][j] = fma(splat(weights[r][i]), part, run[r][j]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < rows * wide; ++i) {
      float* const sum = sums[i / wide] + d + i % wide * kLanes;
      store(sum, load(sum) + run[i / wide][i % wide]);
    }
  }
  if constexpr (wide > 1) add_values<rows, wide / 2>(weights, value, count, sums, ahead, d);
}

// One thread's scratch.
class Attender {
 public:
  explicit Attender(const TreeAttention& a)
      : width_(a.width),
        step_(round_up(width_)),
        keys_(a.k, a.pages, kRun),
        values_(a.v, a.pages, kRun + a.nodes),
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
    const int entries = task.entry(rows - 1) + 1;
    const int shared = std::max<int64_t>(task.root - task.start, 0) / kRun * kRun;
    const int64_t apart = round_up(entries, kRun) + kLanes;
    if (scores_.size() < size_t(rows * apart)) scores_.resize(rows * apart);
    const Rows scores{scores_.data(), apart};
    const Rows sums{sums_, step_};
    const int64_t work = int64_t{2} * rows * entries * step_ / kLanes;
    Lookahead ahead = next ? Lookahead(*next, work) : Lookahead();

    score_entries(task, entries, scores, ahead);
    tails_.clear();
    float totals[kRows];
    for (int r = 0; r < rows; ++r) {
      const Tail& tail = tails_.emplace_back(task, r, shared);
      float* const own = scores[r] + shared;
      for (int i = 0; i < tail.count; ++i) own[i] = own[tail.entries[i]];
      totals[r] = exponentiate(scores[r], shared + tail.count);
    }

    std::fill_n(sums[0], rows * step_, 0.0f);
    for (int first = 0; first < shared; first += kRun) {
      const Run values = values_.fetch(task, first, kRun);
      const auto value = [values](int i) { return values[i]; };
      int r = 0;
      for (; r + 1 < rows; r += 2)
        add_values<2>(scores.from(r, first), value, kRun, sums.from(r), ahead);
      if (r < rows) add_values<1>(scores.from(r, first), value, kRun, sums.from(r), ahead);
    }
    const Run values = values_.fetch(task, shared, entries - shared);
    for (int r = 0; r < rows; ++r) {
      const Tail& tail = tails_[r];
      for (int first = 0; first < tail.count; first += kRun) {
        const auto value = [values, seen = tail.entries + first](int i) { return values[seen[i]]; };
        const int count = std::min(kRun, tail.count - first);
        add_values<1>(scores.from(r, shared + first), value, count, sums.from(r), ahead);
      }
      for (int d = 0; d < step_; d += kLanes) store(sums[r] + d, load(sums[r] + d) / totals[r]);
      task.out(r).write(sums[r], width_);
    }
  }

  // Scores each row against every entry up to its own, whether it sees that entry or not.
  void score_entries(const Task& task, int entries, Rows scores, Lookahead& ahead) const {
    const Rows queries{queries_, step_};
    int own[kRows];
    for (int r = 0; r < task.rows; ++r) {
      store(queries[r] + step_ - kLanes, Floats{});
      task.a.q[task.request][task.query_head(r)][task.query(r)].read(queries[r], width_);
      for (int d = 0; d < step_; d += kLanes)
        store(queries[r] + d, load(queries[r] + d) * task.a.scale);
      own[r] = task.entry(r);
    }
    for (int first = 0; first < entries; first += kRun) {
      const int count = std::min(kRun, entries - first);
      const Run keys = keys_.fetch(task, first, count);
      int r = 0;
      for (; r + 1 < task.rows; r += 2) {
        const int needed = std::min(count, own[r + 1] + 1 - first);
        score<2>(queries.from(r), keys, needed, scores.from(r, first), ahead);
      }
      if (r < task.rows) score<1>(queries.from(r), keys, count, scores.from(r, first), ahead);
    }
  }

  const int width_;
  const int step_;
  Entries keys_;
  Entries values_;
  const Buffer<float> queries_;  // [kRows,step_]
  const Buffer<float> sums_;     // the same
  std::vector<float> scores_;    // [rows,positions]
  std::vector<Tail> tails_;      // [rows]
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
