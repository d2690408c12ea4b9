// What one task of tree attention reads: its rows, their keys and values, and which of them each
// row sees.
#pragma once

#include "slots.h"

namespace lantern {

constexpr int kRows = 64;  // in a task
constexpr int kRun = 32;   // positions in one running sum: long ones err more than PyTorch's
constexpr int kSums = 8;   // vectors that are summed at once, so that none waits for another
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
  int entry(int row) const { return root + node(row) - start; }  // its own, from slot `start`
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

  // `work` is this task's, in products of vectors.
  Lookahead(const Task& next, int64_t work) {
    const TreeAttention& a = next.a;
    const auto dense = [&](const Tensor& x) { return x.stride(3) == 1 && x.stride(2) == a.width; };
    if (next.first || a.pages || !dense(a.k) || !dense(a.v) || !next.fits()) return;
    const int64_t slots = next.root + a.nodes - next.start;
    if (slots <= 0) return;
    keys_ = a.k.address(next.request, next.head, next.start);
    values_ = a.v.address(next.request, next.head, next.start);
    half_ = slots * a.width * a.k.item_size() / 2;
    pace_ = (half_ << kFraction) / work + 1;
  }

  void advance(int work) {
    due_ += work * pace_;
    const int64_t due = std::min(due_ >> kFraction, half_);
    int64_t done = done_;
    for (; done < due; done += 64) {
      for (const char* line : {keys_, keys_ + half_, values_, values_ + half_}) {
        __builtin_prefetch(line + done + 512);
        // A CPU drops the prefetches that come faster than memory answers. A read waits instead.
        (void)*static_cast<const volatile char*>(line + done);
      }
    }
    done_ = done;
  }

 private:
  static constexpr int kFraction = 8;  // the bits of `pace_` and `due_` that are parts of a byte
  const char* keys_ = nullptr;
  const char* values_ = nullptr;
  // In bytes of one stream.
  int64_t half_ = 0;
  int64_t pace_ = 0;
  int64_t due_ = 0;
  int64_t done_ = 0;
};

// Adjacent keys or values as fp32, padded with zeros to whole vectors. There are at least kSums to
// read.
struct Run {
  const float* first;
  int64_t step;

  const float* operator[](int64_t i) const { return first + i * step; }
};

// A cache of keys or values. A task's entries are numbered from its slot `start`.
class Entries {
 public:
  // `most` is the longest run that will be fetched.
  Entries(const Tensor& cache, const Tensor& pages, int most)
      : cache_(cache),
        width_(cache.size(3)),
        step_(round_up(width_)),
        // Slots that are far apart would crowd a few sets of the CPU's cache.
        in_place_(cache.dtype == kFloat32 && !pages && cache.stride(3) == 1 && width_ == step_ &&
                  cache.stride(2) <= kMaxWidth),
        copies_(most * step_) {
    std::fill_n(copies_.data(), (width_ == step_ ? kSums : most) * step_, 0.0f);
  }

  // Entries `first` to `first` + `count` - 1. The result holds until the next call.
  Run fetch(const Task& task, int64_t first, int count) const {
    if (in_place_ && count >= kSums)
      return {cache_.pointer<float>(task.request, task.head, task.start + first), cache_.stride(2)};
    const char* entries[kRun + kMaxNodes];
    const Slots slots(cache_, task.a.pages, task.request);
    slots.locate(cache_.address(0, task.head), task.start + first, count, entries);
    with_float_type(cache_.dtype, [&, count, stride = cache_.stride(3), width = width_,
                                   step = step_, to = copies_.data()](auto type) {
      for (int i = 0; i < count; ++i)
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

// What a row sees after the `shared` entries, which are the prefix's whole runs.
struct Tail {
  int count = 0;
  int entries[kRun + kMaxNodes];  // by position, and counted from entry `shared`

  Tail(const Task& task, int row, int shared) {
    const int node = task.node(row);
    const int64_t root = task.root - task.start - shared;  // negative if nodes lie before `start`
    for (; count < root; ++count) entries[count] = count;
    for (int word = 0; word <= node / 32; ++word) {
      uint32_t bits = *task.a.ancestors.pointer<int32_t>(task.request, node, word);
      for (; bits; bits &= bits - 1) {
        const int ancestor = 32 * word + __builtin_ctz(bits);
        if (root + ancestor >= 0 && ancestor < node) entries[count++] = root + ancestor;
      }
    }
    entries[count++] = root + node;
  }
};

}  // namespace lantern
