// The PTX instructions that CUDA C++ has no function for. All exist from sm_80 on.
//
// A fragment is a warp's share-out of a matrix, with two 16-bit floats to a register and the lower
// column in the lower half. Of each 8x8 block, lane l holds row l / 4, columns 2 * (l % 4) and up.
#pragma once

#include <cstdint>

#include "../common/constants.h"
#include "block.cuh"

#ifndef __CUDACC__
#include <host_instructions.h>  // the tests' stand-ins, for a host compiler
#else

namespace lantern {

// These instructions name shared memory by addresses of 32 bits.
DEVICE unsigned shared_address(const void* at) {
  return static_cast<unsigned>(__cvta_generic_to_shared(at));
}

DEVICE void store_shared(unsigned to, uint16_t value) {
  asm volatile("st.shared.u16 [%0], %1;" : : "r"(to), "h"(value) : "memory");
}

// sum [16,8] += a [16,16] * b [16,8]. The blocks of `a` run down, then across. `b` is given
// transposed, as two blocks side by side. `sum` has two floats of the top block, then two of the
// bottom one.
template <int kDtype>
DEVICE void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (kDtype == kFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Four 8x8 blocks from shared memory. Lane l names row l % 8 of block l / 8: 16 aligned bytes.
template <bool kTransposed>
DEVICE void load_blocks(unsigned (&blocks)[4], unsigned row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(row)
                 : "memory");
  }
}

// Two floats, rounded to nearest, in one register.
template <int kDtype>
DEVICE unsigned pack(float low, float high) {
  unsigned pair;
  if constexpr (kDtype == kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Starts a copy of 8 or 16 aligned bytes from global to shared memory. One that is not `wanted`
// reads nothing, and writes zeros. Only the longer copy can bypass L1.
template <int kBytes>
DEVICE void copy_async(unsigned to, const char* from, bool wanted) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(from), "r"(wanted ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                 :
                 : "r"(to), "l"(from), "r"(wanted ? 8 : 0)
                 : "memory");
  }
}

// Closes this thread's group of copies, which may be empty.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest groups. Other threads see the data after a barrier.
template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

}  // namespace lantern

#endif
