// 64 rows of 16-bit floats in shared memory, on their way from global memory to the tensor cores.
#pragma once

#include "attention.h"
#include "instructions.cuh"

namespace lantern {

constexpr int kTileRows = 64;
constexpr int kTileThreads = 128;

// Eight lanes copy four rows together, 16 rows apart. The next eight lanes start four rows on,
// which puts their 8-byte copies in the other half of the banks.
DEVICE unsigned first_copied_row() {
  const unsigned group = threadIdx.x / 8;
  return group / 8 * 8 + group % 2 * 4 + group / 2 % 4;
}

// Each of those rows has two lanes that may supply its address: a low one, and a high one.
DEVICE int supplied_row() { return first_copied_row() + threadIdx.x % 4 * 16; }
DEVICE bool is_high_lane() { return threadIdx.x & 4; }

// Hides where a value came from, or the compiler would work it out again at each use.
DEVICE unsigned kept(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// One thread's way into any tile, which is named by its `shared_address`.
//
// A row is a multiple of 128 bytes, so every row starts in the same bank. Its 16-byte pieces are
// therefore permuted by the row's number. Then the eight rows of a block lie in different banks,
// and so do the pieces that neighboring lanes copy.
template <int kColumns>
class TileAccess {
 public:
  static constexpr int kRowBytes = 2 * kColumns;
  static constexpr int kBytes = kTileRows * kRowBytes;

  DEVICE TileAccess()
      : copied_(kept(offset(first_copied_row(), 0))),
        down_first_(kept(offset(lane() % 16, lane() / 16 * 16))),
        across_first_(kept(offset(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2 * 16))) {}

  // Starts copying the rows that the low lanes, or the high ones, give as `supplied`. Columns from
  // `width` on become 0. The whole block calls this.
  template <bool kHighLanes>
  DEVICE void fetch(unsigned tile, const uint16_t* supplied, const Heads& heads, int width) const {
    const uint16_t* rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto address = reinterpret_cast<unsigned long long>(supplied);
      const auto theirs = __shfl_sync(kAllLanes, address, 4 * kHighLanes + i, 8);
      rows[i] = reinterpret_cast<const uint16_t*>(theirs);
    }
    if (heads.run == 8) {
      copy_runs<8>(tile, rows, width);
    } else if (heads.run == 4) {
      copy_runs<4>(tile, rows, width);
    } else {
      copy_singly(tile, rows, heads.stride[3], width);
    }
  }

  // Each of these reads the square of 16 rows and 16 columns that is number `down` and `across`.

  // As the left operand of `multiply_add`.
  DEVICE void queries(unsigned (&blocks)[4], unsigned tile, int down, int across) const {
    load_blocks<false>(blocks, in_square(tile, down, across, down_first_));
  }

  // As two right operands, of eight keys each.
  DEVICE void keys(unsigned (&blocks)[4], unsigned tile, int down, int across) const {
    load_blocks<false>(blocks, in_square(tile, down, across, across_first_));
  }

  // As two right operands, of eight columns each.
  DEVICE void values(unsigned (&blocks)[4], unsigned tile, int down, int across) const {
    load_blocks<true>(blocks, in_square(tile, down, across, down_first_));
  }

 private:
  static DEVICE unsigned offset(unsigned row, unsigned byte) {
    return row * kRowBytes + (byte ^ row % 8 * 16);
  }

  // `corner` is an offset in the first square. Only bytes within 128 are permuted.
  static DEVICE unsigned in_square(unsigned tile, int down, int across, unsigned corner) {
    return tile + (corner ^ across % 4 * 32) + (16 * down * kRowBytes + across / 4 * 128);
  }

  template <int kRun>
  DEVICE void copy_runs(unsigned tile, const uint16_t* const (&rows)[4], int width) const {
    const int first = threadIdx.x % 8 * kRun;
#pragma unroll
    for (int skip = 0; skip < kColumns; skip += 8 * kRun) {
      const unsigned to = tile + (copied_ ^ 2 * (first + skip % 64)) + skip / 64 * 128;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* from = reinterpret_cast<const char*>(rows[i] + first + skip);
        copy_async<2 * kRun>(to + 16 * i * kRowBytes, from, first + skip < width);
      }
    }
  }

  // For any strides and alignment. It is slow, since it waits for its loads.
  DEVICE void copy_singly(unsigned tile, const uint16_t* const (&rows)[4], int64_t stride,
                          int width) const {
#pragma unroll 1
    for (int column = threadIdx.x % 8; column < kColumns; column += 8) {
      const unsigned to = tile + (copied_ ^ 2 * column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_shared(to + 16 * i * kRowBytes,
                     column < width ? __ldg(rows[i] + column * stride) : 0);
      }
    }
  }

  unsigned copied_;  // column 0 of the first row that this lane copies
  // The row that this lane names to `load_blocks`, by the order of a square's four blocks.
  unsigned down_first_;
  unsigned across_first_;
};

}  // namespace lantern
