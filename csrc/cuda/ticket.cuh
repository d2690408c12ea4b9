// Finding the last block to finish, with a counter that nobody has to zero.
//
// A counter that outlived the launch would be shared between streams and graphs, and zeroing a
// fresh one would take a second launch. So the counter is a fresh word of any contents, and it
// counts only while its top 55 bits are a tag. The first block to find no tag writes one, and the
// last block erases it, so freed memory never keeps a tag. Arbitrary bits match once in 2^55.
#pragma once

#include "block.cuh"

namespace lantern {

class Ticket {
 public:
  // Only reads, so that the wait overlaps the block's first loads. `word` may be null.
  DEVICE explicit Ticket(unsigned long long* word) : word_(word) {
    if (word && thread() == 0) seen_ = *static_cast<volatile unsigned long long*>(word);
  }

  // Every block calls this, or none does. If another block was first, the swap fails harmlessly.
  DEVICE void open() {
    if (thread() == 0 && (seen_ & ~kCount) != kTag) atomicCAS(word_, seen_, kTag);
  }

  // Whether this block is the last of `blocks`. If so, it may read what the others wrote.
  DEVICE bool take(int blocks, int& shared_flag) {
    __syncthreads();
    if (thread() == 0) {
      __threadfence();
      const bool last = static_cast<int>(atomicAdd(word_, 1ull) & kCount) == blocks - 1;
      if (last) {
        *word_ = 0;
        __threadfence();
      }
      shared_flag = last;
    }
    __syncthreads();
    return shared_flag;
  }

 private:
  static constexpr unsigned long long kTag = 0x7fb5c3a96e1d8400ull, kCount = 511;

  unsigned long long* word_;
  unsigned long long seen_ = 0;
};

}  // namespace lantern
