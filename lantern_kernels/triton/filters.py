"""Temperature, top-k and top-p, as the `weight` of a row (see row.py)."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .row import FLT_MAX, INF, LOG2_E, block_at, total_weight, truth, weigh


@triton.jit
def _flip(bits: tensor) -> tensor:
    """Between a float's bits and an int32 in the floats' order, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def to_rank(z: tensor) -> tensor:
    return _flip(z.to(tl.int32, bitcast=True))


@triton.jit
def from_rank(rank: tensor) -> tensor:
    return _flip(rank).to(tl.float32, bitcast=True)


@triton.jit
def _measure(
    row: tl.tuple,
    held: tensor,
    weight: tl.tuple,
    floor: tensor,
    BY_MASS: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tensor:
    """The count or the mass of the tokens from `floor` up."""
    sums = tl.full(held.shape, -0.0, tl.float32)
    for start in range(0, WIDTH, held.shape[0]):
        z = block_at(row, held, start, WIDTH, GUIDED)
        raised = (weight[0], weight[1], floor)
        sums += weigh(z, raised) if BY_MASS else tl.where(z >= floor, 1.0, 0.0)
    return tl.sum(sums)


@triton.jit
def _nearest(
    row: tl.tuple,
    held: tensor,
    floor: tensor,
    ABOVE: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tensor:
    """The lowest z from `floor` up, or the highest below it."""
    best = tl.full((), INF if ABOVE else -INF, tl.float32)
    for start in range(0, WIDTH, held.shape[0]):
        z = block_at(row, held, start, WIDTH, GUIDED)
        if ABOVE:
            best = tl.minimum(best, tl.min(tl.where(z >= floor, z, INF)))
        else:
            best = tl.maximum(best, tl.max(tl.where(z < floor, z, -INF)))
    return best


@triton.jit
def _deviations(share: tensor) -> tensor:
    """Grows about in proportion to the floor that keeps this share of a bell curve."""
    halvings = 127 - share.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23  # a rough -log2
    return tl.sqrt(tl.maximum(halvings, 0.0))


@triton.jit
def _raise_floor(
    row: tl.tuple,
    held: tensor,
    weight: tl.tuple,
    goal: tensor,
    whole: tensor,
    close: tensor,
    BY_MASS: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tensor:
    """A floor that keeps the fewest tokens whose count or mass reaches `goal`, out of `whole`.

    The answer stays between the ranks `low` and `high`. Interpolation only chooses where to look
    next, so it decides the number of passes and never the result. It starts at the lowest
    floor if that is thought to be `close`.
    """
    low = to_rank(weight[2])
    high = to_rank(weight[0])
    whole = tl.full((), whole, tl.float32)
    aim = _deviations(goal / whole)
    # By how much each end misses.
    under = tl.where(close, 0.0, aim)
    over = _deviations(0.5 / whole) - aim
    before = whole
    rounds = 0
    while low < high:
        guess = from_rank(low) + (from_rank(high) - from_rank(low)) * (under / (under + over))
        halved = (low >> 1) + (high >> 1) + ((low | high) & 1)  # ends in 32 rounds on any input
        middle = tl.where(truth(tl.abs(guess) < INF) & (rounds < 12), to_rank(guess), halved)
        middle = tl.minimum(tl.maximum(middle, low + 1), high)
        kept = _measure(row, held, weight, from_rank(middle), BY_MASS, WIDTH, GUIDED)
        miss = tl.abs(_deviations(kept / whole) - aim)
        # Close to the goal, or in a gap, an end moves on to a token. Only that can settle a tie.
        snaps = truth(tl.abs(kept - goal) * 100 <= goal) | truth(kept == before) | (rounds >= 5)
        if (kept == goal) & (not BY_MASS):
            low = middle
            high = middle
        elif kept >= goal:
            low = middle
            under = miss
            over = tl.where(before >= goal, 0.7 * over, over)
            if snaps & (low < high):
                low = tl.maximum(
                    low, to_rank(_nearest(row, held, from_rank(middle), True, WIDTH, GUIDED))
                )
        else:
            high = middle - 1
            under = tl.where(before < goal, 0.7 * under, under)
            over = miss
            if snaps & (low < high):
                high = tl.minimum(
                    high, to_rank(_nearest(row, held, from_rank(middle), False, WIDTH, GUIDED))
                )
        before = kept
        rounds = rounds + 1
    return from_rank(low)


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
    BLOCK: constexpr = held.shape[0]
    _, temperature, top_k, top_p = filters
    sampling = temperature > 0
    rate = tl.div_rn(LOG2_E, tl.where(sampling, temperature, 1.0))
    rate = tl.minimum(tl.maximum(rate, 2.0**-126), FLT_MAX)  # 0 times a mask would be NaN
    if sampling & (top_k >= 1) & (top_k < WIDTH):
        close = truth(top_k < BLOCK // 2) & (BLOCK < WIDTH)
        if BLOCK < WIDTH:  # noqa: SIM102 (the outer test is made at compile time)
            if close:  # the k-th of the values held is at most the row's, and seldom less
                weight = high, rate, low
                low = _raise_floor(row, held, weight, top_k, WIDTH, False, False, BLOCK, GUIDED)
        low = _raise_floor(row, held, (high, rate, low), top_k, WIDTH, close, False, WIDTH, GUIDED)
    if sampling & (top_p < 1):
        whole = total_weight(row, held, (high, rate, low), WIDTH, GUIDED)
        low = _raise_floor(
            row, held, (high, rate, low), top_p * whole, whole, False, True, WIDTH, GUIDED
        )
    return high, rate, low
