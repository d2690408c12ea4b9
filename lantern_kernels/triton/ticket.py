"""Finding the last program to finish, with an int64 of any contents: see csrc/cuda/ticket.cuh."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

_TAG = constexpr(0x7FB5C3A96E1D8400)
_COUNT = constexpr(511)


@triton.jit
def peek(word: tensor) -> tensor:
    """Call early, so that the wait overlaps other work."""
    return tl.load(word, volatile=True)


@triton.jit
def tag(word: tensor, seen: tensor) -> None:
    """Makes the word a counter, unless another program was first."""
    mark = tl.full((), _TAG, tl.int64)
    # No branch on `seen`: each thread loaded its own, and they may differ.
    tl.atomic_cas(word, seen, tl.where((seen >> 9) == (mark >> 9), seen, mark), sem="relaxed")


@triton.jit
def take(word: tensor, programs: tensor) -> tensor:
    """Whether this is the last. If so, it may load the others' stores with cache_modifier=".cg"."""
    tl.debug_barrier()
    last = (tl.atomic_add(word, 1, sem="acq_rel") & _COUNT) == programs - 1
    tl.store(word, 0, last)
    return last


@triton.jit
def is_last(word: tensor, seen: tensor, programs: tensor) -> tensor:
    tag(word, seen)
    return take(word, programs)
