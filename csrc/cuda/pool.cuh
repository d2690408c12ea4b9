// Bounded aggregation: the longest prefix of a token's neighbors whose mass fits a budget.
#pragma once

#include "load.cuh"

namespace lantern {

DEVICE bool valid_budget(const Rule& rule, float value) {
  return rule.kind == kLanternPP ? value >= 1 && value < INFINITY : value >= 0 && value <= 1;
}

// For a first candidate of mass `own` out of `total`, chosen and not sampled.
DEVICE float budget_of(const Rule& rule, float value, float own, float total) {
  return rule.kind == kLanternPP ? (value - 1) * own : value * total;
}

// A token's row of the table. A round covers two entries a thread. Making one starts the first
// round's loads, so a caller makes the next sibling's before it works on this one's.
class Neighbors {
 public:
  // Null for a `column` that is negative or has no row.
  static DEVICE const char* row_of(const Rule& rule, int column) {
    const int code = column - rule.shift;
    const bool listed = rule.k > 0 && column >= 0 && code >= 0 && code < rule.codes;
    return listed ? address(rule.table, code) : nullptr;
  }

  DEVICE Neighbors(const Rule& rule, const char* row) : row_(row) {
    first_[0] = entry(rule, 0), first_[1] = entry(rule, 1);
  }

  DEVICE explicit operator bool() const { return row_ != nullptr; }

  // Where this thread's `slot`-th entry stands in the row.
  static DEVICE int rank(unsigned slot) {
    return slot / 2 * 2 * kThreads + 2 * thread() + slot % 2;
  }

  // That entry's column, or `width` and above if it is not in the row.
  DEVICE unsigned column(const Rule& rule, int slot) const {
    const int code = slot == 0 ? first_[0] : slot == 1 ? first_[1] : entry(rule, slot);
    return code < 0 ? UINT_MAX : unsigned(code) + unsigned(rule.shift);
  }

 private:
  DEVICE int entry(const Rule& rule, int slot) const {
    if (!row_ || rank(slot) >= rule.k) return -1;
    const int64_t at = rank(slot) * rule.table.stride[1];
    if (rule.table.dtype == kInt32) return load<int>(row_ + 4 * at);
    const long long code = load<long long>(row_ + 8 * at);
    return code == static_cast<int>(code) ? static_cast<int>(code) : -1;
  }

  const char* row_;
  int first_[2];
};

// One thread's part of a pool.
struct Share {
  float through = 0;   // the pool's mass up to its last member
  int count = 0;       // likewise its size, which may pass the end of the table's row
  unsigned slots = 0;  // a bit for each of its members that has mass

  // The whole pool's mass. Floats from 0 up are in the order of their bits.
  DEVICE float mass(Block& block) const {
    return __int_as_float(block.max(__float_as_int(through)));
  }
};

// Every call of mass_of(column) is followed by a barrier. `neighbors` must not be empty. They are
// those of column `own`, which has no mass if it is listed among them.
template <class Mass>
DEVICE Share pool(Block& block, const Rule& rule, const Neighbors& neighbors, int own, int width,
                  float budget, Mass mass_of) {
  Share share;
  float earlier = 0;
  const auto round = [&](int slot) {
    float mass[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned column = neighbors.column(rule, slot + i);
      mass[i] = (column < unsigned(width)) & (column != unsigned(own)) ? mass_of(column) : 0.0f;
    }
    const Scan scan = block.scan(mass[0] + mass[1]);
    float running = earlier + scan.before;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      running += mass[i];
      if (running <= budget) {
        share.through = running, share.count = Neighbors::rank(slot + i) + 1;
        share.slots |= unsigned(mass[i] > 0) << (slot + i);
      }
    }
    return (slot + 2) * kThreads < rule.k && (earlier += scan.total) <= budget;
  };
  if (round(0)) {  // apart from the others, since its entries are in registers
    for (int slot = 2; round(slot);) slot += 2;
  }
  return share;
}

}  // namespace lantern
