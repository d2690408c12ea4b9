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

  DEVICE Neighbors(const Rule& rule, int column) : row_(row_of(rule, column)) {
    first_[0] = entry(rule, 0), first_[1] = entry(rule, 1);
  }

  DEVICE explicit operator bool() const { return row_ != nullptr; }

  // Where this thread's `slot`-th entry stands in the row.
  static DEVICE int rank(unsigned slot) {
    return slot / 2 * 2 * kThreads + 2 * thread() + slot % 2;
  }

  // That entry's column, or -1 if it is not one of the `width`.
  DEVICE int column(const Rule& rule, int slot, int width) const {
    const int code = slot == 0 ? first_[0] : slot == 1 ? first_[1] : entry(rule, slot);
    const unsigned column = unsigned(code) + unsigned(rule.shift);
    return code >= 0 && column < unsigned(width) ? static_cast<int>(column) : -1;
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
  float mass = 0;
  int count = 0;
  unsigned slots = 0;  // a bit for each of its members that has mass
};

// Every call of mass_of(column) is followed by a barrier. `neighbors` must not be empty.
template <class Mass>
DEVICE Share pool(Block& block, const Rule& rule, const Neighbors& neighbors, int width,
                  float budget, Mass mass_of) {
  Share share;
  float earlier = 0;
  int slot = 0;
  do {
    float mass[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = neighbors.column(rule, slot + i, width);
      mass[i] = column < 0 ? 0.0f : mass_of(column);
    }
    const Scan<float> scan = block.scan(mass[0] + mass[1]);
    float running = earlier + scan.before;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      running += mass[i];
      if (running <= budget && Neighbors::rank(slot + i) < rule.k) {
        share.mass += mass[i], ++share.count;
        share.slots |= unsigned(mass[i] > 0) << (slot + i);
      }
    }
    earlier += scan.total, slot += 2;
  } while (slot * kThreads < rule.k && earlier <= budget);
  return share;
}

}  // namespace lantern
