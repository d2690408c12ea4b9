"""Finding a request's slots in a KV cache.

`table` is (the request's row of the page table, its stride, the number of pages in the cache).
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor


def slot_arguments(value: int | Tensor) -> tuple[Tensor | None, int, int]:
    """The first three arguments of `slot_of`."""
    return (value, value.stride(0), 0) if isinstance(value, Tensor) else (None, 0, value)


@triton.jit
def slot_of(values: tensor, stride: tensor, number: tensor, request: tensor) -> tensor:
    if values is None:
        slot = tl.full((), number, tl.int64)
    else:
        slot = tl.load(values + request * stride).to(tl.int64)
    return slot


@triton.jit
def locate(table: tl.tuple, slots: tensor, wanted: tensor, PAGE: constexpr) -> tuple:
    """The page and the entry in it of each `wanted` slot, and whether that page exists."""
    slots = slots.to(tl.uint32)
    page = tl.load(table[0] + (slots // PAGE).to(tl.int64) * table[1], wanted, other=0)
    return page.to(tl.int64), (slots % PAGE).to(tl.int64), wanted & (page >= 0) & (page < table[2])
