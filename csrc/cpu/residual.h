// What is left of a node's distribution as its children are rejected.
#pragma once

#include "pool.h"
#include "row.h"

namespace lantern {

// r lives in the row's urn, over the survivors alone, and is never renormalised.
class Residual {
 public:
  Residual(Row& row, const Pooling& pooling)
      : row_(row),
        pooling_(pooling),
        survivor_of_(pooling.neighbors() ? row.width : 0),
        members_(pooling.neighbors()),
        before_(std::max(row.width, pooling.neighbors())) {}

  // Sets r to p, for a row that was just guided.
  void start(const Filters& filters) {
    unmap_survivors();  // while the last row's columns are still there
    row_.filter(filters);
    row_.weigh(filters.temperature);
  }

  double at(int column) const {
    const int survivor = row_.survivor(column);
    return survivor < 0 ? 0 : row_.urn[survivor] / row_.urn.total();
  }

  // The mass that a candidate pools under r. A masked candidate pools none. A caller that asks
  // only whether the mass reaches `enough` may get any mass clearly beyond that.
  double pool(int column, double budget, double enough) {
    member_count_ = 0;
    if (!pooling_.lists(column) || row_.masked(column)) return 0;
    if (row_.columns && !mapped_) map_survivors();
    const int32_t* survivor_of = row_.columns ? survivor_of_.data() : nullptr;
    float *const weights = row_.urn.weights(), *const before = before_;
    int32_t* const members = members_;
    weights[row_.width] = 0;  // for the columns that were cut
    Ints survivors = {};
    int count = 0;
    const auto masses_of = [&](Ints columns) {
      return gather(weights, survivors = survivor_of ? gather(survivor_of, columns) : columns);
    };
    const auto join = [&](Floats masses, unsigned bits) {
      compress(members + count, survivors, bits), compress(before + count, masses, bits);
      count += count_bits(bits);
    };
    const double total = row_.urn.total();
    const double mass =
        pooling_.pool(column, budget * total, (enough + 1e-6) * total, masses_of, join).mass;
    member_count_ = count;
    return mass / total;
  }

  // Takes out the pool that was last made, and its chosen child.
  void reject(int column) {
    Urn& urn = row_.urn;
    const int survivor = row_.survivor(column);
    const float own = survivor < 0 ? 0 : urn[survivor];
    if (member_count_) clear_pool(), urn.recount();
    if (own > 0) urn.remove(survivor);
    if (urn.total() > 0) return;
    for (int i = 0; i < member_count_; ++i) urn.weights()[members_[i]] = before_[i];
    if (own > 0) urn.weights()[survivor] = own;
    urn.recount();
  }

  // Takes out that pool if `pooled`, and then d: the shares of `drafter`, which spans the row.
  void reject(const Urn& drafter, bool pooled) {
    Urn& urn = row_.urn;
    const int count = row_.count;
    const float total = urn.total(), drafted = drafter.total();
    const float *r = urn.weights(), *q = drafter.weights();
    const int32_t* columns = row_.columns;
    std::copy_n(r, count, before_.data());
    if (pooled) clear_pool();
    urn.fill(count, [=](int i) {
      const Floats d =
          columns ? gather(q, load(columns + i) & (lane_ids() < count - i)) : load(q + i);
      return max(load(r + i) / total - d / drafted, Floats{});
    });
    if (!(urn.total() > 0)) urn.fill(count, [&](int i) { return load(before_ + i); });
  }

  int draw(float uniform) const { return row_.column(row_.urn.draw(uniform)); }

 private:
  // A binary search for each of a thousand neighbors would cost more than the row did.
  void map_survivors() {
    int32_t* const survivor_of = survivor_of_;
    const int32_t *const columns = row_.columns, count = row_.count;
    if (!filled_) std::fill_n(survivor_of, int{row_.width}, int{row_.width});
    for (int i = 0; i < count; ++i) survivor_of[columns[i]] = i;
    filled_ = true, mapped_ = count, mapped_columns_ = columns;
  }

  void unmap_survivors() {
    int32_t* const survivor_of = survivor_of_;
    const int32_t *const columns = mapped_columns_, count = mapped_, cut = row_.width;
    for (int i = 0; i < count; ++i) survivor_of[columns[i]] = cut;
    mapped_ = 0;
  }

  void clear_pool() {
    float* const weights = row_.urn.weights();
    const int32_t* const members = members_;
    for (int i = 0, count = member_count_; i < count; ++i) weights[members[i]] = 0;
  }

  Row& row_;
  const Pooling& pooling_;
  Buffer<int32_t> survivor_of_;  // once filled, the row's width at all but the mapped columns
  const int32_t* mapped_columns_ = nullptr;
  int mapped_ = 0;
  bool filled_ = false;
  Buffer<int32_t> members_;  // the survivors in the last pool
  Buffer<float> before_;     // the weights that a rejection changes, should rounding leave nothing
  int member_count_ = 0;
};

}  // namespace lantern
