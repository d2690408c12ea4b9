// A row from which tokens can be removed. A removed token reads as NaN, which weighs nothing.
#pragma once

#include "row.cuh"

namespace lantern {

__host__ DEVICE int mask_words(unsigned width) { return (width + 127) / 128 * 4; }

DEVICE bool is_removed(float z) { return z != z; }

// A held row is overwritten, so passes pay nothing for removal. A streamed one has a bit a token.
template <bool kHeld>
class ErasableRow : public Row<kHeld> {
 public:
  // `memory` holds mask_words(width) words, and then what Row needs.
  DEVICE ErasableRow(const Logits& logits, int request, int row, float cfg_scale, unsigned* memory)
      : Row<kHeld>(logits, request, row, cfg_scale,
                   reinterpret_cast<float4*>(memory + mask_words(logits.width))),
        removed_(memory) {
    const int words = kHeld ? 0 : mask_words(logits.width);
    for (int i = thread(); i < words; i += kThreads) removed_[i] = 0;
  }

  // Returns whether the token was removed already.
  DEVICE bool remove(unsigned column) const {
    if (kHeld) return is_removed(atomicExch(held() + column, NAN));
    return atomicOr(&removed_[column / 32], 1u << column % 32) >> column % 32 & 1;
  }

  DEVICE void restore(unsigned column) const {
    if (kHeld) {
      held()[column] = this->guide_.at(column);
    } else {
      atomicAnd(&removed_[column / 32], ~(1u << column % 32));
    }
  }

  DEVICE float operator[](unsigned column) const {
    const float z = Row<kHeld>::operator[](column);
    return !kHeld && removed_[column / 32] >> column % 32 & 1 ? NAN : z;
  }

  // z of a token that is not removed. Unlike [], it may be read while other tokens are removed.
  DEVICE float present(unsigned column) const { return Row<kHeld>::operator[](column); }

  template <class Visit>
  DEVICE void each_group(Visit visit) const {
    Row<kHeld>::each_group([&](unsigned group, float4 z) {
      if (const unsigned gone = kHeld ? 0 : removed_[group / 8] >> group % 8 * 4 & 15) {
        z = make_float4(gone & 1 ? NAN : z.x, gone & 2 ? NAN : z.y, gone & 4 ? NAN : z.z,
                        gone & 8 ? NAN : z.w);
      }
      visit(group, z);
    });
  }

 private:
  DEVICE float* held() const { return reinterpret_cast<float*>(this->memory_); }

  unsigned* removed_;
};

}  // namespace lantern
