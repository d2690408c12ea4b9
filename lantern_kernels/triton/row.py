"""A row of guided logits z.

`row` is (cond, its stride, uncond, its stride, cfg_scale). `held` is the row, kept in
registers. When WIDTH is larger, `held` has only some of its highest values, and each pass computes
blocks of that size again from L2.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..reference import masks

_MASK_GAP = constexpr(masks.MASK_GAP)
INF = constexpr(float("inf"))
FLT_MAX = constexpr(3.4028234663852886e38)
LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def truth(comparison: tensor) -> tensor:
    """The interpreter broadcasts a comparison of scalar floats as a float, unless it is this."""
    return tl.where(comparison, True, False)


@triton.jit
def setting(values: tensor, stride: tensor, number: tensor, request: tensor) -> tensor:
    if values is None:
        value = tl.full((), number, tl.float32)
    else:
        value = tl.load(values + request * stride).to(tl.float32)
    return value


@triton.jit
def valid_filters(filters: tl.tuple, GUIDED: constexpr) -> tensor:
    cfg_scale, temperature, top_k, top_p = filters
    valid = (temperature >= 0) & (temperature < INF) & (top_k >= -1) & (top_p > 0) & (top_p <= 1)
    return truth(valid & (tl.abs(cfg_scale) < INF if GUIDED else cfg_scale == 1))


@triton.jit
def line(base: tensor, strides: tl.tuple, request: tensor, index: tensor, first: tensor) -> tensor:
    """The address of column `first` in a row of a [B,R,V] tensor."""
    offset = request * strides[0] + index.to(tl.int64) * strides[1]
    return base + offset + tl.full((), first, tl.int64) * strides[2]


@triton.jit
def row_at(
    cond: tensor,
    cond_strides: tl.tuple,
    uncond: tensor,
    uncond_strides: tl.tuple,
    request: tensor,
    index: tensor,
    first: tensor,
    cfg_scale: tensor,
) -> tuple:
    cond = line(cond, cond_strides, request, index, first)
    uncond = line(uncond, uncond_strides, request, index, first)
    return cond, cond_strides[2], uncond, uncond_strides[2], cfg_scale


@triton.jit
def _load(base: tensor, stride: tensor, columns: tensor, inside: tensor) -> tuple:
    """The logits, and the value at or below which they are masked."""
    x = tl.load(base + columns.to(tl.int64) * stride, inside, other=-INF).to(tl.float32)
    if base.dtype.element_ty == tl.float16:
        lowest = tl.full((), -65504.0, tl.float32)
    else:
        lowest = tl.full((), -3.3895313892515355e38, tl.float32)  # bf16's, in fp32 too
    return x, lowest


@triton.jit
def _mix(cond: tensor, uncond: tensor, scale: tensor) -> tensor:
    return uncond + scale * (cond - uncond)


@triton.jit
def guide(row: tl.tuple, columns: tensor, inside: tensor, GUIDED: constexpr) -> tuple:
    """z at `columns`, -inf where masked or not `inside`; and NaN at each fault, otherwise 0."""
    cond, lowest = _load(row[0], row[1], columns, inside)
    z = cond
    masked = cond <= lowest
    highest = cond
    if GUIDED:
        uncond, lowest = _load(row[2], row[3], columns, inside)
        masked = masked | (uncond <= lowest)
        z = tl.where(row[4] == 1, cond, _mix(cond, uncond, row[4]))  # mixing would part ties
        highest = tl.maximum(cond, uncond, tl.PropagateNan.ALL)
    faults = tl.maximum(highest, tl.where(masked, 0.0, tl.abs(z)), tl.PropagateNan.ALL) * 0.0
    return tl.where(masked, -INF, z), faults


@triton.jit
def _stand_in(
    base: tensor, stride: tensor, column: tensor, wanted: tensor, WIDTH: constexpr
) -> tensor:
    logit = _load(base, stride, column, column >= 0)[0]
    peak = logit
    if wanted & truth(logit < -_MASK_GAP):
        for start in range(0, WIDTH, 1024):
            columns = start + tl.arange(0, 1024)
            peak = tl.maximum(peak, tl.max(_load(base, stride, columns, columns < WIDTH)[0]))
    return truth(peak - logit > _MASK_GAP)


@triton.jit
def may_pool(
    row: tl.tuple, column: tensor, z: tensor, peak: tensor, WIDTH: constexpr, GUIDED: constexpr
) -> tensor:
    """Whether one column, of the given z, has no mask of any kind: see reference/masks.py."""
    allowed = truth(peak - z <= _MASK_GAP)
    if GUIDED:
        allowed = allowed & ~_stand_in(row[0], row[1], column, allowed, WIDTH)
        allowed = allowed & ~_stand_in(row[2], row[3], column, allowed, WIDTH)
    return allowed


@triton.jit
def _read_plain(row: tl.tuple, WIDTH: constexpr, BLOCK: constexpr, GUIDED: constexpr) -> tuple:
    """`read` for a row with no mask and no fault, in half the instructions.

    The last result says whether the row is one: the sum of the logits' squares shows either.
    """
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    z, lowest = _load(row[0], row[1], columns, inside)
    squares = z * z
    if GUIDED:
        uncond, other = _load(row[2], row[3], columns, inside)
        squares = tl.fma(uncond, uncond, squares)
        lowest = tl.maximum(lowest, other)
    plain = truth(tl.sum(tl.where(inside, squares, 0.0)) < lowest * lowest)
    if GUIDED:
        plain = plain & truth(row[4] != 1) & truth(tl.abs(row[4]) < 1e18)
        z = _mix(z, uncond, row[4])
    held = tl.where(inside, z, -INF)
    return held, tl.min(tl.where(inside, z, INF)), tl.max(held), plain


@triton.jit
def _read_long(row: tl.tuple, WIDTH: constexpr, BLOCK: constexpr, GUIDED: constexpr) -> tuple:
    """Deals the row out to BLOCK / 4 lanes, and holds the four highest z of each."""
    columns = tl.arange(0, BLOCK // 4)
    faults = tl.zeros(columns.shape, tl.float32)
    lows = faults + INF
    first = faults - INF
    second = first
    third = first
    fourth = first
    for start in tl.range(0, WIDTH, BLOCK // 4, loop_unroll_factor=2):
        z, more = guide(row, start + columns, start + columns < WIDTH, GUIDED)
        faults = faults + more
        lows = tl.minimum(lows, tl.where(z == -INF, INF, z))
        first, z = tl.maximum(first, z), tl.minimum(first, z)
        second, z = tl.maximum(second, z), tl.minimum(second, z)
        third, fourth = tl.maximum(third, z), tl.maximum(fourth, tl.minimum(third, z))
    held = tl.join(tl.join(first, second), tl.join(third, fourth)).reshape(BLOCK)
    return held, tl.min(lows), tl.max(first), truth(tl.sum(faults) == 0)


@triton.jit
def read(row: tl.tuple, WIDTH: constexpr, BLOCK: constexpr, GUIDED: constexpr) -> tuple:
    """Returns `held`, the lowest and highest unmasked z, and whether the row is sound."""
    if BLOCK < WIDTH:
        held, low, high, sound = _read_long(row, WIDTH, BLOCK, GUIDED)
    else:
        held, low, high, sound = _read_plain(row, WIDTH, BLOCK, GUIDED)
        if ~sound:
            # Looking for faults in the whole row at once would spill registers.
            _, low, high, sound = _read_long(row, WIDTH, BLOCK if BLOCK < 8192 else 8192, GUIDED)
            columns = tl.arange(0, BLOCK)
            held = guide(row, columns, columns < WIDTH, GUIDED)[0]
    return held, low, high, sound & truth(high > -INF)


@triton.jit
def block_at(
    row: tl.tuple, held: tensor, start: tensor, WIDTH: constexpr, GUIDED: constexpr
) -> tensor:
    z = held
    if held.shape[0] < WIDTH:
        columns = start + tl.arange(0, held.shape[0])
        z = guide(row, columns, columns < WIDTH, GUIDED)[0]
    return z


@triton.jit
def weigh(z: tensor, weight: tl.tuple) -> tensor:
    """The unnormalised probability. `weight` is (the highest z, log2(e) / temperature, floor)."""
    return tl.exp2((tl.where(z >= weight[2], z, -INF) - weight[0]) * weight[1])


@triton.jit
def total_weight(
    row: tl.tuple, held: tensor, weight: tl.tuple, WIDTH: constexpr, GUIDED: constexpr
) -> tensor:
    sums = tl.full(held.shape, -0.0, tl.float32)  # adding to -0 takes no instruction
    for start in range(0, WIDTH, held.shape[0]):
        sums += weigh(block_at(row, held, start, WIDTH, GUIDED), weight)
    return tl.sum(sums)
