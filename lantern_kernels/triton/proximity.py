"""Nearest codes: distances for a slab of rows, then a program a row to select and sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch
from .row import FLT_MAX, INF

SCRATCH_BYTES = 96 * 2**20
_LAST = constexpr(1 << 62)  # after every key


@triton.jit
def distance_kernel(
    out: tensor, axes: tensor, codes: tensor, dims: tensor, first: tensor, rows: tensor,
    ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Squared distances from `axes` [D,C]. Differences: |a|² - 2ab + |b|² would cancel."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in tl.range(dims, loop_unroll_factor=4):  # so that loads overlap
        mine = tl.load(axes + first + row, row < rows, other=0.0).to(tl.float32)
        difference = mine - tl.load(axes + column, column < codes, other=0.0).to(tl.float32)
        total += difference * difference
        axes += codes
    total = tl.where(first + row == column, INF, tl.where(total < INF, total, FLT_MAX))
    tl.store(out + row * codes + column, total, (row < rows) & (column < codes))


@triton.jit
def _keys(distances: tensor, start: tensor, codes: tensor, BLOCK: constexpr) -> tensor:
    """The distance's bits, then the id: no two are equal, and a tie goes to the lower id."""
    ids = start + tl.arange(0, BLOCK)
    bits = tl.load(distances + ids, ids < codes, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(ids < codes, (bits.to(tl.int64) << 18) + ids, _LAST)


@triton.jit
def _collect(
    distances: tensor,
    found: tensor,
    bound: tensor,
    codes: tensor,
    ROOM: constexpr,
    BLOCK: constexpr,
) -> tensor:
    """Counts the keys up to `bound`, and stores as many as there is room for."""
    count = 0
    for start in range(0, codes, BLOCK):
        keys = _keys(distances, start, codes, BLOCK)
        near = (keys <= bound).to(tl.int32)
        place = count + tl.cumsum(near) - 1
        tl.store(found + place, keys, (near != 0) & (place < ROOM))
        count += tl.sum(near)
    tl.debug_barrier()
    return count


@triton.jit
def select_kernel(
    table: tensor, distances: tensor, found: tensor, codes: tensor, k: tensor,
    ROOM: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    distances, found = distances + row * codes, found + row * ROOM
    # Any bound that k of the lanes' minima meet is met by at least k keys, and seldom many more.
    least = _keys(distances, 0, codes, BLOCK)
    for start in range(BLOCK, codes, BLOCK):
        least = tl.minimum(least, _keys(distances, start, codes, BLOCK))
    low, high = tl.min(least), tl.max(tl.where(least == _LAST, 0, least))
    while low < high:
        middle = (low + high) >> 1
        lanes = tl.sum((least <= middle).to(tl.int32))
        high = tl.where(lanes >= k, middle, high)
        low = tl.where(lanes < k, middle + 1, tl.where(lanes <= k + (ROOM - k) // 4, middle, low))

    # If there are too many after all, bisect on the whole row.
    low, bound = high * 0, high
    count = _collect(distances, found, bound, codes, ROOM, BLOCK)
    while (count < k) | (count > ROOM):
        low, high = tl.where(count < k, bound + 1, low), tl.where(count < k, high, bound)
        bound = (low + high) >> 1
        count = _collect(distances, found, bound, codes, ROOM, BLOCK)

    places = tl.arange(0, ROOM)
    nearest = tl.sort(tl.load(found + places, places < count, other=_LAST))
    tl.store(table + row * k + places, (nearest & ((1 << 18) - 1)).to(tl.int32), places < k)


def proximity_table(codes: Tensor, k: int) -> Tensor:
    count, dims = codes.shape
    axes = codes.T.contiguous()
    room = max(32, triton.next_power_of_2(k + k // 2))
    block = max(32, min(triton.next_power_of_2(count), max(4096, room)))
    slab = min(count, SCRATCH_BYTES // (4 * count + 8 * room))
    slab -= slab % 64 if 64 < slab < count else 0
    table = codes.new_empty((count, k), dtype=torch.int32)
    distances = codes.new_empty((slab, count), dtype=torch.float32)
    found = codes.new_empty((slab, room), dtype=torch.int64)
    with launch.on_device(codes):
        for first in range(0, count, slab):
            rows = min(slab, count - first)
            grid = triton.cdiv(rows, 64), triton.cdiv(count, 128)
            distance_kernel[grid](distances, axes, count, dims, first, rows, 64, 128)
            select_kernel[(rows,)](
                table[first:], distances, found, count, k, room, block,
                num_warps=max(4, block // 512),
            )  # fmt: skip
    return table
