// Stands in for csrc/cuda/instructions.cuh, with the layouts that the PTX ISA gives.
#pragma once

#include <cuda_fp16.h>

#include <array>

namespace host {

inline float widen(int dtype, unsigned pair, int index) {
  const unsigned short value = pair >> 16 * index;
  return dtype == lantern::kFloat16 ? __half2float(value) : bits<float>(unsigned(value) << 16);
}

// To nearest, and to even on a tie.
inline unsigned narrow(int dtype, float value) {
  if (std::isnan(value)) return 0x7fff;
  const unsigned all = bits<unsigned>(value);
  if (dtype == lantern::kBFloat16) return (all + 0x7fff + (all >> 16 & 1)) >> 16;
  const unsigned sign = all >> 31 << 15;
  if (std::fabs(value) >= 65520) return sign | 0x7c00;
  const int exponent = std::max(std::ilogb(value), -14);
  const unsigned steps = std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent));
  return sign | (((exponent + 14) << 10) + steps);
}

}  // namespace host

namespace lantern {

inline unsigned shared_address(const void* at) { return uintptr_t(at) - uintptr_t(shared_memory); }

inline void store_shared(unsigned to, uint16_t value) {
  std::memcpy(host::shared_at(to, sizeof value), &value, sizeof value);
}

template <int kDtype>
void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Operands {
    float a[8], b[4];
  } mine;
  for (int i = 0; i < 8; ++i) mine.a[i] = host::widen(kDtype, a[i / 2], i % 2);
  for (int i = 0; i < 4; ++i) mine.b[i] = host::widen(kDtype, i < 2 ? b0 : b1, i % 2);
  const Operands* lanes = host::exchange(mine);
  for (int i = 0; i < 4; ++i) {
    const int row = lane() / 4 + i / 2 * 8;
    const int column = lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const float left = lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2];
      const float right = lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
      sum[i] += left * right;
    }
  }
}

template <bool kTransposed>
void load_blocks(unsigned (&blocks)[4], unsigned row) {
  using Row = std::array<unsigned short, 8>;
  const unsigned banks = __reduce_add_sync(kAllLanes, 1u << (lane() / 8 * 8 + row / 16 % 8));
  if (banks != ~0u) host::fail("a block's rows share banks");
  const Row* rows = host::exchange(*static_cast<const Row*>(host::shared_at(row, sizeof(Row))));
  for (int block = 0; block < 4; ++block) {
    const auto entry = [&](int across) -> unsigned {
      const int down = lane() / 4;
      return kTransposed ? rows[8 * block + across][down] : rows[8 * block + down][across];
    };
    blocks[block] = entry(lane() % 4 * 2) | entry(lane() % 4 * 2 + 1) << 16;
  }
}

template <int kDtype>
unsigned pack(float low, float high) {
  return host::narrow(kDtype, low) | host::narrow(kDtype, high) << 16;
}

template <int kBytes>
void copy_async(unsigned to, const char* from, bool wanted) {
  if (reinterpret_cast<uintptr_t>(from) % kBytes) host::fail("a misaligned copy");
  host::start_copy(host::shared_at(to, kBytes), wanted ? from : nullptr, kBytes);
}

inline void commit_copies() { host::commit_copies(); }

template <int kPending>
void await_copies() {
  host::await_copies(kPending);
}

}  // namespace lantern
