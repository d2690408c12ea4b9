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
        before_(row.width) {}

  // Sets r to p, for a row that was just guided.
  void start(const Filters& filters) {
    row_.filter(filters);
    row_.weigh(filters.temperature);
    mapped_ = false;
  }

  double at(int column) const {
    const int survivor = row_.survivor(column);
    return survivor < 0 ? 0 : row_.urn[survivor] / row_.urn.total();
  }

  // Pools a candidate's neighbors under r. A masked candidate has none.
  Pool pool(int column, double budget) {
    if (!pooling_.lists(column) || row_.z[column] == -kInfinity) return {};
    if (row_.columns && !mapped_) map_survivors();
    std::fill_n(members_.data(), pooling_.neighbors(), -1);
    const double total = row_.urn.total();
    const int32_t* survivor_of = row_.columns ? survivor_of_.data() : nullptr;
    float* weights = row_.urn.weights();
    weights[row_.count] = 0;  // for the columns that were cut
    const auto mass_of = [=, members = members_.data()](int rank, int64_t neighbor) {
      return weights[members[rank] = survivor_of ? survivor_of[neighbor] : neighbor];
    };
    const Pool pool = pooling_.pool(column, budget * total, mass_of);
    return {pool.mass / total, pool.size};
  }

  // Takes out a chosen child, and the `pool` that was last made.
  void reject(int column, Pool pool) {
    Urn& urn = row_.urn;
    const int survivor = row_.survivor(column);
    const float own = survivor < 0 ? 0 : urn[survivor];
    if (pool.mass > 0) {
      for (int rank = 0; rank < pool.size; ++rank)
        if (members_[rank] >= 0) before_[members_[rank]] = urn[members_[rank]];
      clear(pool);
      urn.recount();
    }
    if (own > 0) urn.remove(survivor);
    if (urn.total() > 0) return;
    for (int rank = 0; pool.mass > 0 && rank < pool.size; ++rank)
      if (members_[rank] >= 0) urn.weights()[members_[rank]] = before_[members_[rank]];
    if (own > 0) urn.weights()[survivor] = own;
    urn.recount();
  }

  // Takes out the `pool` that was last made, and then d: `drafter`, over the whole row, as shares.
  void reject(const Urn& drafter, Pool pool) {
    Urn& urn = row_.urn;
    const int count = row_.count;
    const float total = urn.total(), drafted = drafter.total();
    const float *r = urn.weights(), *q = drafter.weights();
    const int32_t* columns = row_.columns;
    std::copy_n(r, count, before_.data());
    clear(pool);
    urn.fill(count, [=](int i) {
      Floats d = load(q + i);
      for (int lane = 0; columns && lane < std::min(kLanes, count - i); ++lane)
        d[lane] = q[columns[i + lane]];
      return max(load(r + i) / total - d / drafted, Floats{});
    });
    if (!(urn.total() > 0)) urn.fill(count, [&](int i) { return load(before_ + i); });
  }

  int draw(float uniform) const { return row_.column(row_.urn.draw(uniform)); }

 private:
  // A binary search for each of a thousand neighbors would cost more than the row did.
  void map_survivors() {
    std::fill_n(survivor_of_.data(), row_.width, int32_t(row_.count));
    for (int i = 0; i < row_.count; ++i) survivor_of_[row_.columns[i]] = i;
    mapped_ = true;
  }

  void clear(Pool pool) {
    float* weights = row_.urn.weights();
    for (int rank = 0; rank < pool.size; ++rank)
      if (members_[rank] >= 0) weights[members_[rank]] = 0;
  }

  Row& row_;
  const Pooling& pooling_;
  Buffer<int32_t> survivor_of_;
  Buffer<int32_t> members_;  // each pooled rank's survivor, or -1 outside the row
  Buffer<float> before_;     // r, should rounding leave nothing
  bool mapped_ = false;
};

}  // namespace lantern
