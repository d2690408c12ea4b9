// Tree attention with a running softmax, a block of keys at a time. The queries that share a key
// head are its "rows". Many rows lie across a vector's lanes; with few, a head's columns do.
#include <cfloat>

#include "product.h"
#include "slots.h"

namespace lantern {
namespace {

constexpr int kKeys = 48, kRows = 64, kFewRows = kLanes / 2, kTile = 2 * kLanes;
constexpr int kMaxWidth = 256;
constexpr int kRun = 64;  // products in one running sum: longer ones err more than PyTorch's

struct TreeAttention : Named {
  Tensor q = get("q");                                  // [B,H,M,D]
  Tensor k = get("k"), v = get("v");                    // [B,Hkv,S,D], or [pages,Hkv,size,D]
  Tensor ancestors = get("ancestors");                  // [B,N,words]
  Tensor prefix = get("prefix"), start = get("start");  // [B]
  Tensor pages = get("pages");                          // [B,pages a request] or None
  Tensor out = get("out");                              // [B,M,H,D]
  float scale = real("scale");
  int width = q.size(3), nodes = ancestors.size(1), queries = q.size(2);
  int64_t group = q.size(1) / k.size(1);
};

// One head of one request's keys or values.
class Head {
 public:
  Head(const Tensor& cache, const Tensor& pages, int64_t request, int64_t head)
      : slots(cache, pages, request), first_(cache[0][head][0]) {
    // Rows that are far apart would crowd a few sets of the CPU's cache.
    const bool close = cache.stride(3) == 1 && cache.stride(2) <= kMaxWidth;
    if (cache.dtype == kFloat32 && close && !pages) slot_step_ = cache.stride(2);
  }

  void locate(int64_t slot, int count, const char** rows) const {
    slots.locate(first_.data, slot, count, rows);
  }

  // Up to kKeys slots as a matrix of fp32, converted into rows `step` apart unless it is one.
  Matrix stage(int64_t slot, int count, float* to, int64_t step) const {
    const char* rows[kKeys];
    locate(slot, count, rows);
    const int64_t width = first_.size(0), stride = first_.stride(0);
    if (slot_step_) return {reinterpret_cast<const float*>(rows[0]), slot_step_, 1};
    with_float_type(first_.dtype, [=](auto type) {
      for (int i = 0; i < count; ++i)
        convert(to + i * step, 1, reinterpret_cast<const decltype(type)*>(rows[i]), stride, width);
    });
    return {to, step, 1};
  }

  const Slots slots;

 private:
  Tensor first_;
  int64_t slot_step_ = 0;  // where the slots serve as they lie
};

// Up to kRows rows of one key head, in the order of their nodes.
struct Task {
  const TreeAttention& a;
  int64_t request, head, first;
  int rows;
  Head keys{a.k, a.pages, request, head}, values{a.v, a.pages, request, head};
  int64_t root = a.prefix.integer(request), start = std::max<int64_t>(a.start.integer(request), 0);

  int query(int row) const { return a.group == 1 ? first + row : (first + row) / a.group; }
  int node(int row) const { return a.nodes - a.queries + query(row); }
  int64_t query_head(int row) const { return (head - query(row)) * a.group + first + row; }
  int64_t end(int row) const { return root + node(row) + 1; }  // ancestors have lower indices
  Tensor out(int row) const { return a.out[request][query(row)][query_head(row)]; }
  int32_t ancestors(int row, int word) const {
    return *a.ancestors.pointer<int32_t>(request, node(row), word);
  }

  void read_query(int row, float* to) const {
    a.q[request][query_head(row)][query(row)].read(to, a.width);
    for (int d = 0; d < a.width; d += kLanes) store(to + d, load(to + d) * a.scale);
  }

  bool fits() const {
    return root >= 0 && root <= keys.slots.count() - a.nodes &&
           keys.slots.mapped(start, root + a.nodes);
  }
};

// The sums of four vectors' lanes.
void store_sums(float* to, const Floats* x) {
#if defined(LANTERN_AVX2)
  const Floats pairs = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  _mm_storeu_ps(to, _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1));
#else
  for (int j = 0; j < 4; ++j) to[j] = sum_of(x[j]);
#endif
}

// One thread's scratch.
class Attender {
 public:
  explicit Attender(const TreeAttention& a)
      : width_(a.width),
        step_(round_up(width_)),
        memory_(2 * (kKeys + kRows) * step_),
        keys_(memory_),
        values_(keys_ + kKeys * step_),
        queries_(values_ + kKeys * step_),
        sums_(queries_ + kRows * step_) {}

  void run(const Task& task) {
    float row[kMaxWidth];
    const auto spoil = [&](int r) {
      std::fill_n(row, width_, kNaN), task.out(r).write(row, width_);
    };
    if (!task.fits()) {
      for (int r = 0; r < task.rows; ++r) spoil(r);
      return;
    }
    const bool contiguous = task.a.k.stride(3) == 1 && task.a.v.stride(3) == 1;
    task.rows <= kFewRows && contiguous && width_ >= kLanes ? attend_few(task) : attend_many(task);
    // A node before `start` sees itself alone, and no other node may touch its slot.
    for (int r = 0; r < task.rows && task.end(r) <= task.start; ++r) {
      const int64_t slot = task.end(r) - 1;
      if (task.values.slots.mapped(slot, slot + 1)) {
        task.out(r).write(task.values.stage(slot, 1, row, 0).data, width_);
      } else {
        spoil(r);
      }
    }
  }

 private:
  // `queries_` and `sums_` are [rows,step_], and the cache is read as it lies. A row's last vector
  // ends at its last column, so it may repeat some: the query holds 0 for those.
  void attend_few(const Task& task) {
    const int whole = step_ - kLanes, repeats = step_ - width_;
    for (int r = 0; r < task.rows; ++r) {
      float* query = queries_ + r * step_;
      task.read_query(r, query);
      store(query + whole, lane_ids() < repeats ? Floats{} : load(query + width_ - kLanes));
      peaks_[r] = -FLT_MAX, totals_[r] = 0;
    }
    std::fill_n(sums_, task.rows * step_, 0.0f);

    for (int64_t slot = task.start, end = task.end(task.rows - 1); slot < end; slot += kKeys) {
      const int count = std::min<int64_t>(kKeys, end - slot);
      const char *keys[kKeys], *values[kKeys];
      task.keys.locate(slot, count, keys), task.values.locate(slot, count, values);
      std::fill(keys + count, keys + round_up(count, 4), keys[0]);
      with_float_type(task.a.k.dtype, [&](auto type) {
        for (int r = 0; r < task.rows; ++r)
          update_row<decltype(type)>(task, r, slot, count, keys, values);
      });
    }
    for (int r = 0; r < task.rows; ++r) {
      float* sums = sums_ + r * step_;
      store(sums + width_ - kLanes, load(sums + whole));
      for (int d = 0; d < width_; d += kLanes) store(sums + d, load(sums + d) / totals_[r]);
      task.out(r).write(sums, width_);
    }
  }

  template <class T>
  void update_row(const Task& task, int r, int64_t slot, int count, const char* const* keys,
                  const char* const* values) {
    const float* query = queries_ + r * step_;
    const int64_t step = step_, last = width_ - kLanes;
    for (int i = 0; i < count; i += 4) {
      Floats dots[4] = {};
      const auto add = [&](int64_t d, int64_t column) {
        for (int j = 0; j < 4; ++j)
          dots[j] =
              fma(load(query + d), load(reinterpret_cast<const T*>(keys[i + j]) + column), dots[j]);
      };
      for (int64_t d = 0; d < last; d += kLanes) add(d, d);
      add(step - kLanes, last);
      store_sums(scores_ + i, dots);
    }
    store(scores_ + count, splat(-kInfinity));
    for (int64_t node = std::max<int64_t>(slot - task.root, 0); node < slot + count - task.root;
         ++node)
      if (!(task.ancestors(r, node / 32) >> node % 32 & 1))
        scores_[task.root + node - slot] = -kInfinity;

    Floats tops = splat(peaks_[r]), total = {};
    for (int i = 0; i < count; i += kLanes) tops = max(load(scores_ + i), tops);
    const float peak = max_of(tops), fade = exp(splat(peaks_[r] - peak))[0];
    for (int i = 0; i < count; i += kLanes) {
      const Floats weights = exp(load(scores_ + i) - peak);
      store(scores_ + i, weights), total += weights;
    }
    peaks_[r] = peak, totals_[r] = totals_[r] * fade + sum_of(total);

    int d = 0;
    for (; d + 8 * kLanes <= step; d += 8 * kLanes) add_values<T, 8>(r, d, fade, values, count);
    for (; d + 4 * kLanes <= step; d += 4 * kLanes) add_values<T, 4>(r, d, fade, values, count);
    for (; d < step; d += kLanes) add_values<T, 1>(r, d, fade, values, count);
  }

  template <class T, int wide>
  void add_values(int r, int d, float fade, const char* const* values, int count) {
    float* out = sums_ + r * step_ + d;
    const int64_t last = std::min((wide - 1) * kLanes, width_ - kLanes - d);
    Floats sums[wide];
    for (int j = 0; j < wide; ++j) sums[j] = load(out + j * kLanes) * fade;
    for (int i = 0; i < count; ++i) {
      const T* value = reinterpret_cast<const T*>(values[i]) + d;
      for (int j = 0; j < wide; ++j)
        sums[j] = fma(splat(scores_[i]), load(value + (j + 1 < wide ? j * kLanes : last)), sums[j]);
    }
    for (int j = 0; j < wide; ++j) store(out + j * kLanes, sums[j]);
  }

  // `queries_` and `sums_` are transposed, as a panel [step_,lanes] for each tile of rows. A last
  // tile that one vector can hold has kLanes lanes, and the others have kTile.
  void attend_many(const Task& task) {
    const int rows = task.rows, padded = round_up(rows), step = step_;
    const auto lanes = [&](int r) { return std::min(kTile, padded - r / kTile * kTile); };
    const auto origin = [&](int r) { return r / kTile * kTile * step + r % kTile; };
    float* const square = keys_;  // kLanes rows, on their way in or out
    std::fill_n(square, kLanes * step, 0.0f);
    for (int r = 0; r < padded; r += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        if (r + i < rows) task.read_query(r + i, square + i * step);
        for (int word = 0; word * 32 < task.a.nodes; ++word)
          ancestors_[word][r + i] = task.ancestors(std::min(r + i, rows - 1), word);
      }
      for (int d = 0; d < step; d += kLanes)
        transpose(square + d, step, queries_ + origin(r) + d * lanes(r), lanes(r));
      store(peaks_ + r, splat(-FLT_MAX)), store(totals_ + r, Floats{});
    }
    std::fill_n(sums_, padded * step, 0.0f);

    for (int64_t slot = task.start, end = task.end(rows - 1); slot < end; slot += kKeys) {
      const int count = std::min<int64_t>(kKeys, end - slot);
      const Matrix keys = task.keys.stage(slot, count, keys_, step_);
      const Matrix values = task.values.stage(slot, count, values_, step_);
      for (int r = 0; r < rows; r += kTile) {
        const int seen = std::min<int64_t>(count, task.end(std::min(r + kTile, rows) - 1) - slot);
        if (seen <= 0) continue;
        if (lanes(r) == kTile) update_tile<2>(r, keys, values, slot - task.root, seen);
        if (lanes(r) == kLanes) update_tile<1>(r, keys, values, slot - task.root, seen);
      }
    }
    for (int r = 0; r < padded; r += kLanes) {
      float* const sums = sums_ + origin(r);
      const Floats shares = 1.0f / load(totals_ + r);
      const int apart = lanes(r);
      for (int d = 0; d < step; ++d) store(sums + d * apart, load(sums + d * apart) * shares);
      for (int d = 0; d < step; d += kLanes) transpose(sums + d * apart, apart, square + d, step);
      for (int i = 0; i < kLanes && r + i < rows; ++i)
        task.out(r + i).write(square + i * step, width_);
    }
  }

  // The keys are nodes `first_node` on; a negative node is in the prefix.
  template <int wide>
  void update_tile(int r, Matrix keys, Matrix values, int64_t first_node, int count) {
    float *const scores = scores_, *const sums = sums_ + r * step_;
    const auto at = [](int i, int j) { return (i * wide + j) * kLanes; };
    for (int d = 0; d < width_; d += kRun) {
      const auto add = [=](int i, int j, Floats dot) {
        store(scores + at(i, j), d ? load(scores + at(i, j)) + dot : dot);
      };
      const float* panel = queries_ + r * step_ + at(d, 0);
      multiply<wide>({keys.data + d, keys.row_step, 1}, panel, count, std::min(kRun, width_ - d),
                     add);
    }

    Floats fades[wide];
    for (int j = 0; j < wide; ++j, r += kLanes) {
      for (int64_t i = std::max<int64_t>(-first_node, 0); i < count; ++i) {
        const int node = first_node + i;
        const Ints hidden = (load(ancestors_[node / 32] + r) >> node % 32 & 1) == 0;
        store(scores + at(i, j), hidden ? splat(-kInfinity) : load(scores + at(i, j)));
      }
      Floats peak = load(peaks_ + r), total = {};
      for (int i = 0; i < count; ++i) peak = max(load(scores + at(i, j)), peak);
      for (int i = 0; i < count; ++i) {
        const Floats weights = exp(load(scores + at(i, j)) - peak);
        store(scores + at(i, j), weights), total += weights;
      }
      fades[j] = exp(load(peaks_ + r) - peak);
      store(peaks_ + r, peak), store(totals_ + r, fma(load(totals_ + r), fades[j], total));
    }
    multiply<wide>({values.data, 1, values.row_step}, scores, width_, count,
                   [&](int d, int j, Floats sum) {
                     store(sums + at(d, j), fma(load(sums + at(d, j)), fades[j], sum));
                   });
  }

  const int width_, step_;
  Buffer<float> memory_;
  float *const keys_, *const values_, *const queries_, *const sums_;
  alignas(64) float scores_[kKeys * kTile], peaks_[kRows], totals_[kRows];
  alignas(64) int32_t ancestors_[kMaxNodes / 32][kRows];
};

void tree_attention(const TreeAttention& a) {
  require(a.width <= kMaxWidth && a.nodes <= kMaxNodes, "the head or the tree is too large");
  const int64_t heads = a.k.size(1), rows = a.queries * a.group, parts = (rows + kRows - 1) / kRows;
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
