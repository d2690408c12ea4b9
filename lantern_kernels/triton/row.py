"""A row of guided logits z, and its filters.

`row` is (cond, its stride, uncond, its stride, cfg_scale). `held` is the row's first block, kept
in registers; when WIDTH is larger, each pass computes the blocks again from L2.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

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
    cond: tensor, cond_strides: tl.tuple, uncond: tensor, uncond_strides: tl.tuple,
    request: tensor, index: tensor, first: tensor, cfg_scale: tensor,
) -> tuple:  # fmt: skip
    cond = line(cond, cond_strides, request, index, first)
    uncond = line(uncond, uncond_strides, request, index, first)
    return cond, cond_strides[2], uncond, uncond_strides[2], cfg_scale


@triton.jit
def _load(base: tensor, stride: tensor, columns: tensor, inside: tensor) -> tuple:
    x = tl.load(base + columns.to(tl.int64) * stride, inside, other=0.0).to(tl.float32)
    if base.dtype.element_ty == tl.float16:
        masked = x <= -65504.0
    elif base.dtype.element_ty == tl.bfloat16:
        masked = x <= -3.3895313892515355e38
    else:
        masked = x <= -FLT_MAX
    return x, masked | ~inside


@triton.jit
def guide(row: tl.tuple, columns: tensor, inside: tensor, GUIDED: constexpr) -> tuple:
    """z at `columns`, -inf where masked or not `inside`; and which entries are sound."""
    z, masked = _load(row[0], row[1], columns, inside)
    sound = z < INF
    if GUIDED:
        uncond, also_masked = _load(row[2], row[3], columns, inside)
        masked = masked | also_masked
        z = tl.where(row[4] == 1, z, uncond + row[4] * (z - uncond))
        sound = sound & (uncond < INF) & (masked | (tl.abs(z) < INF))
    return tl.where(masked, -INF, z), sound


@triton.jit
def read(row: tl.tuple, WIDTH: constexpr, BLOCK: constexpr, GUIDED: constexpr) -> tuple:
    """Returns `held`, the lowest and highest unmasked z, and whether the row is sound."""
    columns = tl.arange(0, BLOCK)
    held, sound = guide(row, columns, columns < WIDTH, GUIDED)
    high = tl.max(tl.where(sound, held, INF))
    low = tl.min(tl.where(held == -INF, INF, held))
    for start in range(BLOCK, WIDTH, BLOCK):
        z, fine = guide(row, start + columns, start + columns < WIDTH, GUIDED)
        high = tl.maximum(high, tl.max(tl.where(fine, z, INF)))
        low = tl.minimum(low, tl.min(tl.where(z == -INF, INF, z)))
    return held, low, high, truth(tl.abs(high) < INF)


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
    return tl.where(z >= weight[2], tl.exp2((z - weight[0]) * weight[1]), 0.0)


@triton.jit
def total_weight(
    row: tl.tuple, held: tensor, weight: tl.tuple, WIDTH: constexpr, GUIDED: constexpr
) -> tensor:
    total = 0.0
    for start in range(0, WIDTH, held.shape[0]):
        total += tl.sum(weigh(block_at(row, held, start, WIDTH, GUIDED), weight))
    return total


@triton.jit
def _flip(bits: tensor) -> tensor:
    """Between a float's bits and an int32 in the floats' order, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _rank(z: tensor) -> tensor:
    return _flip(z.to(tl.int32, bitcast=True))


@triton.jit
def _value(rank: tensor) -> tensor:
    return _flip(rank).to(tl.float32, bitcast=True)


@triton.jit
def _raise_floor(
    row: tl.tuple,
    held: tensor,
    weight: tl.tuple,
    goal: tensor,
    BY_MASS: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tensor:
    """By bisection, a floor that keeps the fewest tokens whose count or mass reaches `goal`."""
    low, high = _rank(weight[2]), _rank(weight[0])
    rounds = 0
    while low < high:
        # Halving the values suits logits. Halving the ranks ends within 32 rounds on any input.
        by_value = _rank(0.5 * _value(low) + 0.5 * _value(high))
        by_rank = (low >> 1) + (high >> 1) + ((low | high) & 1)
        middle = tl.minimum(tl.maximum(tl.where(rounds < 16, by_value, by_rank), low + 1), high)
        kept = 0.0
        for start in range(0, WIDTH, held.shape[0]):
            z = block_at(row, held, start, WIDTH, GUIDED)
            kept += tl.sum(tl.where(z >= _value(middle), weigh(z, weight) if BY_MASS else 1.0, 0.0))
        low = tl.where(kept >= goal, middle, low)
        high = tl.where(kept >= goal, high, middle - 1)
        if not BY_MASS:
            high = tl.where(kept == goal, low, high)
        rounds += 1
    return _value(low)


@triton.jit
def softmax(
    row: tl.tuple,
    held: tensor,
    low: tensor,
    high: tensor,
    filters: tl.tuple,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tuple:
    """The `weight` of a sound row under temperature, top-k and top-p."""
    _, temperature, top_k, top_p = filters
    sampling = temperature > 0
    rate = tl.minimum(tl.div_rn(LOG2_E, tl.where(sampling, temperature, 1.0)), FLT_MAX)
    if sampling & (top_k >= 1) & (top_k < WIDTH):
        low = _raise_floor(row, held, (high, rate, low), top_k, False, WIDTH, GUIDED)
    if sampling & (top_p < 1):
        goal = top_p * total_weight(row, held, (high, rate, low), WIDTH, GUIDED)
        low = _raise_floor(row, held, (high, rate, low), goal, True, WIDTH, GUIDED)
    return high, rate, low


@triton.jit
def scan_for(masses: tensor, start: tensor, goal: tensor, state: tl.tuple) -> tuple:
    """One block of an inverse-CDF draw. `state` is (mass so far, first id past goal, last id)."""
    columns = start + tl.arange(0, masses.shape[0])
    past = (masses > 0) & (state[0] + tl.cumsum(masses) > goal)
    first = tl.minimum(state[1], tl.min(tl.where(past, columns, 1 << 30)))
    last = tl.maximum(state[2], tl.max(tl.where(masses > 0, columns, -1)))
    return state[0] + tl.sum(masses), first, last
