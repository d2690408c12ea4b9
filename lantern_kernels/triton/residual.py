"""What is left of a node's distribution: as in csrc/cuda/residual.cuh, max(weight - level * q, 0)
with some tokens removed.

`residual` is (row, weight, marks, q, q's stride). `marks` is this program's scratch, with two bits
a column: REMOVED and DRAFTED. `held` has the row's weights if they fit in registers.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .row import INF, block_at, guide, weigh

REMOVED = constexpr(1)
DRAFTED = constexpr(2)
_LIFT = constexpr(2.0**64)  # keeps `level` finite when only denormal probabilities are left


@triton.jit
def clear(marks: tensor, WIDTH: constexpr) -> None:
    tl.debug_barrier()  # the node before may still be reading its marks
    for start in range(0, tl.cdiv(WIDTH, 16), 1024):
        words = start + tl.arange(0, 1024)
        tl.store(marks + words, 0, words < (WIDTH + 63) // 64 * 4)
    tl.debug_barrier()


@triton.jit
def mark(marks: tensor, columns: tensor, bits: constexpr, wanted: tensor) -> tensor:
    """Returns which were removed before, as a token is that a table names twice."""
    shift = (columns & 15) * 2
    before = tl.atomic_or(marks + (columns >> 4), (1 << shift) * bits, wanted, sem="relaxed")
    return ((before >> shift) & REMOVED) != 0


@triton.jit
def restore(marks: tensor, columns: tensor, wanted: tensor) -> None:
    bit = (1 << (columns & 15) * 2) * REMOVED
    tl.atomic_and(marks + (columns >> 4), ~bit, wanted, sem="relaxed")


@triton.jit
def _subtract(
    residual: tl.tuple,
    weights: tensor,
    columns: tensor,
    wanted: tensor,
    level: tensor,
    FROM_Q: constexpr,
) -> tuple:
    q = tl.zeros_like(weights)
    if FROM_Q:
        q = tl.load(residual[3] + columns.to(tl.int64) * residual[4], wanted, other=0.0)
        q = q.to(tl.float32) * _LIFT
        weights = tl.maximum(weights - level * q, 0.0)
    return weights, q


@triton.jit
def gather(
    residual: tl.tuple,
    columns: tensor,
    inside: tensor,
    level: tensor,
    touched: tensor,
    FROM_Q: constexpr,
    GUIDED: constexpr,
) -> tuple:
    """The residual, z and the lifted q (or 0) at `columns`. See `_block` for `touched`."""
    z = guide(residual[0], columns, inside, GUIDED)[0]
    words = tl.load(residual[2] + (columns >> 4), inside & touched, other=0, cache_modifier=".cg")
    r, q = _subtract(residual, weigh(z, residual[1]), columns, inside & touched, level, FROM_Q)
    return tl.where(((words >> (columns & 15) * 2) & REMOVED) != 0, 0.0, r), z, q


@triton.jit
def _block(
    residual: tl.tuple,
    held: tensor,
    start: tensor,
    level: tensor,
    touched: tensor,
    FROM_Q: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tuple:
    """A block of the residual and of the lifted q, and which of its tokens were drafted.

    Unless `touched`, neither the marks nor q are read.
    """
    BLOCK: constexpr = held.shape[0]
    weights = held
    columns = start + tl.arange(0, BLOCK)
    if BLOCK < WIDTH:
        weights = weigh(block_at(residual[0], held, start, WIDTH, GUIDED), residual[1])
    r, q = _subtract(residual, weights, columns, (columns < WIDTH) & touched, level, FROM_Q)
    eights = start // 8 + tl.arange(0, BLOCK // 8)
    halves = residual[2].to(tl.pointer_type(tl.int16)) + eights
    marks = tl.load(halves, (eights * 8 < WIDTH) & touched, 0, cache_modifier=".cg").to(tl.int32)
    pairs = 1 << 2 * tl.arange(0, 8)[None, :]
    removed = ((marks[:, None] & pairs * REMOVED) != 0).reshape(BLOCK)
    return (
        tl.where(removed, 0.0, r),
        q,
        ((marks[:, None] & pairs * DRAFTED) != 0).reshape(BLOCK),
    )


@triton.jit
def recount(
    residual: tl.tuple,
    held: tensor,
    level: tensor,
    FROM_Q: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tuple:
    """The residual's total, and q's over undrafted tokens: infinite if q is no distribution."""
    total = 0.0
    remaining = 0.0
    for start in range(0, WIDTH, held.shape[0]):
        r, q, drafted = _block(residual, held, start, level, True, FROM_Q, WIDTH, GUIDED)
        total += tl.sum(r)
        if FROM_Q:
            remaining += tl.sum(tl.where(q >= 0, tl.where(drafted, 0.0, q), INF))
    return total, remaining


@triton.jit
def _first_past(masses: tensor, goal: tensor) -> tuple:
    """The lowest index whose cumulative mass exceeds `goal`, else the last with any, else -1.

    Also whether one does exceed it.
    """
    # Indices short of the goal are mirrored about the end, so one minimum serves both cases.
    mirror = tl.full((), 2 * masses.shape[0], tl.int32)
    index = tl.arange(0, masses.shape[0])
    keys = tl.where(tl.cumsum(masses) > goal, index, mirror - index)
    best = tl.min(tl.where(masses > 0, keys, mirror + 1))
    return tl.minimum(best, mirror - best), best < masses.shape[0]


@triton.jit
def draw(
    residual: tl.tuple,
    held: tensor,
    level: tensor,
    goal: tensor,
    touched: tensor,
    FROM_Q: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tensor:
    """The lowest column whose cumulative residual exceeds `goal`, else the last with any mass.

    It finds a group of eight columns first, since a sum costs far less than a scan.
    """
    BLOCK: constexpr = held.shape[0]
    first = tl.full((), 0, tl.int32)
    short = goal
    found = tl.full((), 0, tl.int1)
    for start in range(0, WIDTH, BLOCK):
        if ~found:
            r = _block(residual, held, start, level, touched, FROM_Q, WIDTH, GUIDED)[0]
            sums = tl.sum(r.reshape(BLOCK // 8, 8), 1)
            group, found = _first_past(sums, goal)
            if group >= 0:
                first = start + 8 * group
                short = goal - tl.sum(tl.where(tl.arange(0, BLOCK // 8) < group, sums, 0.0))
            if BLOCK < WIDTH:
                goal -= tl.sum(sums)
    columns = first + tl.arange(0, 8)
    r = gather(residual, columns, columns < WIDTH, level, touched, FROM_Q, GUIDED)[0]
    return first + _first_past(r, tl.where(found, short, INF))[0]
