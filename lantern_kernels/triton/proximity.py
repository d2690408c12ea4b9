"""Nearest codes: distances for a slab of rows, then a program a row to select and sort.

A code's key is its distance's bits, then its id: no two are equal, and a tie goes to the lower id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core import checks
from . import launch
from .row import FLT_MAX, INF

SCRATCH_BYTES = 240 * 10**6  # for a copy of the codes and a slab
_ROWS = constexpr(32)
_COLUMNS = constexpr(256)
_ID_BITS = constexpr(checks.TOKEN_BITS)
_IDS = constexpr((1 << checks.TOKEN_BITS) - 1)
_INF_BITS = constexpr(0x7F800000)
_LAST = constexpr(1 << 62)


@triton.jit
def _store(out: tensor, total: tensor, row: tensor, column: tensor, codes: tensor) -> None:
    """A code is no neighbor of itself, and one that is not finite comes after all that are."""
    absent = (row == column) | (column >= codes)
    tl.store(out + column, tl.where(absent, INF, tl.where(total < INF, total, FLT_MAX)))


# Knowing `out` to be aligned, Triton would rearrange the whole tile to store it four at a time.
@triton.jit(do_not_specialize=["out", "codes", "dims"])
def distance_kernel(
    out: tensor, axes: tensor, width: tensor, codes: tensor, dims: tensor, first: tensor
) -> None:
    """Squared distances from `axes` [D,width]. Differences: |a|² - 2ab + |b|² would cancel.

    `width` is padded to whole tiles, so no load needs a mask. With the tile in two halves, a
    thread has 32 rows and 2 columns, and so 10 loads for 128 operations.
    """
    HALF: constexpr = _COLUMNS // 2
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, HALF)[None, :]
    left = tl.zeros((_ROWS, HALF), tl.float32)
    right = tl.zeros((_ROWS, HALF), tl.float32)
    for _ in range(dims):
        mine = tl.load(axes + first + row)
        near = mine - tl.load(axes + column)
        far = mine - tl.load(axes + HALF + column)
        left = left + near * near
        right = right + far * far
        axes += width
    _store(out + row * width, left, first + row, column, codes)
    _store(out + row * width, right, first + row, column + HALF, codes)


@triton.jit
def _bits(distances: tensor, ids: tensor, width: tensor) -> tensor:
    return tl.load(distances + ids, ids < width, other=INF).to(tl.int32, bitcast=True)


@triton.jit
def _collect(
    distances: tensor,
    found: tensor,
    bound: tensor,
    width: tensor,
    ROOM: constexpr,
    BLOCK: constexpr,
) -> tensor:
    """Counts the keys up to `bound`, and stores as many as there is room for."""
    most_bits = (bound >> _ID_BITS).to(tl.int32)
    most_id = (bound & _IDS).to(tl.int32)
    count = 0
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        bits = _bits(distances, ids, width)
        near = (bits <= most_bits - (ids > most_id).to(tl.int32)).to(tl.int32)
        place = count + tl.cumsum(near) - 1
        tl.store(found + place, (bits.to(tl.int64) << _ID_BITS) + ids, (near != 0) & (place < ROOM))
        count += tl.sum(near)
    tl.debug_barrier()
    return count


@triton.jit
def _sort(keys: tensor) -> tensor:
    """A bitonic network as a loop. `tl.sort` unrolls it, and takes many seconds to compile."""
    index = tl.arange(0, keys.shape[0])
    run = 2
    while run <= keys.shape[0]:
        flip = run - 1  # a merge starts by mirroring its second half
        step = run // 2
        while step > 0:
            other = tl.gather(keys, index ^ flip, 0)
            keys = tl.where((other < keys) == ((index & step) == 0), other, keys)
            step //= 2
            flip = step
        run *= 2
    return keys


@triton.jit(do_not_specialize=["table", "k"])
def select_kernel(
    table: tensor,
    distances: tensor,
    found: tensor,
    width: tensor,
    k: tensor,
    ROOM: constexpr,
    BLOCK: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    distances = distances + row * width
    found = found + row * ROOM
    # Any bound that k of the lanes' minima meet is met by at least k keys, and seldom many more.
    least = tl.full((BLOCK,), _INF_BITS, tl.int32)
    for start in range(0, width, BLOCK):
        least = tl.minimum(least, _bits(distances, start + tl.arange(0, BLOCK), width))
    lowest = tl.min(least)
    highest = tl.max(tl.where(least == _INF_BITS, 0, least))
    while lowest < highest:
        middle = lowest + ((highest - lowest) >> 1)
        lanes = -tl.sum((least - middle - 1) >> 31)  # those up to `middle`, by their signs
        highest = tl.where(lanes >= k, middle, highest)
        enough = lanes <= k + (ROOM - k) // 4
        lowest = tl.where(lanes < k, middle + 1, tl.where(enough, middle, lowest))

    # If there are too many after all, bisect on the whole row's keys.
    high = (highest.to(tl.int64) << _ID_BITS) + _IDS
    low = high * 0
    bound = high
    count = 0
    searching = tl.full((), True, tl.int1)
    while searching:
        count = _collect(distances, found, bound, width, ROOM, BLOCK)
        low = tl.where(count < k, bound + 1, low)
        high = tl.where(count < k, high, bound)
        bound = (low + high) >> 1
        searching = (count < k) | (count > ROOM)

    places = tl.arange(0, ROOM)
    nearest = _sort(tl.load(found + places, places < count, other=_LAST))
    tl.store(table + row * k + places, (nearest & _IDS).to(tl.int32), places < k)


def _axes(codes: Tensor, norms: Tensor | None, width: int) -> Tensor:
    """The reference's `as_points`, transposed and padded to `width`, in a single copy."""
    count, dims = codes.shape
    axes = codes.new_zeros((dims + (norms is not None), width), dtype=torch.float32)
    axes[:dims, :count] = codes.T
    if norms is not None:
        axes[:dims, :count].div_(norms)
        axes[dims, :count] = norms.isinf()
    return axes


def proximity_table(codes: Tensor, k: int, norms: Tensor | None) -> Tensor:
    if triton.__version__.startswith("3.3."):
        raise NotImplementedError("Triton 3.3 takes minutes to compile it; pass backend='auto'")
    count = len(codes)
    tile = _ROWS.value
    width = triton.cdiv(count, _COLUMNS.value) * _COLUMNS.value
    axes = _axes(codes, norms, width)
    dims = len(axes)
    room = max(32, triton.next_power_of_2(k + k // 2))
    block = min(triton.next_power_of_2(width), max(4096, room))
    budget = max(SCRATCH_BYTES - axes.nbytes, SCRATCH_BYTES // 3)
    slab = min(width, max(tile, budget // (4 * width + 8 * room) // tile * tile))
    table = codes.new_empty((count, k), dtype=torch.int32)
    distances = codes.new_empty((slab, width), dtype=torch.float32)
    found = codes.new_empty((slab, room), dtype=torch.int64)
    # Long rows come few to a slab, and then each needs more warps to fill the card.
    warps = 16 if width > 32768 or room > 4096 else max(4, block // 512)
    with launch.on_device(codes):
        for first in range(0, count, slab):
            rows = min(slab, count - first)
            grid = triton.cdiv(rows, tile), width // _COLUMNS.value
            distance_kernel[grid](distances, axes, width, count, dims, first)
            select_kernel[(rows,)](
                table[first:], distances, found, width, k, room, block, num_warps=warps
            )
    return table
