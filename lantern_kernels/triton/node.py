"""Judging one node's children.

`waiting` [N] holds node << COLUMN_BITS | column for each child, so that one minimum finds the next
child and its draft, and NONE elsewhere. An outcome is 0 (rejected), 1, or 2 (needed pooled mass).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..core import checks
from .aggregate import BOUNDED_TV, budget_of, lookup, pool
from .residual import DRAFTED, REMOVED, clear, draw, gather, mark, recount, restore
from .row import INF, block_at, guide, may_pool, total_weight, truth, weigh

NONE = constexpr(1 << 30)
UNSOUND = constexpr(-1)
COLUMN_BITS = constexpr(checks.TOKEN_BITS)
_COLUMN = constexpr(checks.MAX_VOCABULARY - 1)


@triton.jit
def _pop(waiting: tensor, key: tensor) -> tuple:
    """The child and column in `key`, and `waiting` without any sibling that drafts the same."""
    column = key & _COLUMN
    return key >> COLUMN_BITS, column, tl.where((waiting & _COLUMN) == column, NONE, waiting)


@triton.jit
def judge_greedy(
    row: tl.tuple,
    held: tensor,
    weight: tl.tuple,
    waiting: tensor,
    outcome: tensor,
    table: tl.tuple,
    value: tensor,
    KIND: constexpr,
    K: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tuple:
    """Returns `outcome` with every child's, and the argmax."""
    index = tl.arange(0, waiting.shape[0])
    best = tl.full((), NONE, tl.int32)
    for start in range(0, WIDTH, held.shape[0]):
        peaks = block_at(row, held, start, WIDTH, GUIDED) == weight[0]
        best = tl.minimum(best, tl.min(tl.where(peaks, start + tl.arange(0, held.shape[0]), NONE)))
    total = total_weight(row, held, weight, WIDTH, GUIDED)
    key = tl.min(waiting)
    while key < NONE:
        child, x, waiting = _pop(waiting, key)
        result = (x == best).to(tl.int32)
        if K > 0:
            z = guide(row, x, x >= 0, GUIDED)[0]
            pools = may_pool(row, x, z, weight[0], WIDTH, GUIDED)
            columns, listed, inside = lookup(table, x, pools, WIDTH, K)
            others = guide(row, columns, inside, GUIDED)[0]
            own = weigh(z, weight)
            pooled = pool(weigh(others, weight), listed, budget_of(value, own, total, KIND))[0]
            result = tl.where((x != best) & (pooled > 0) & (own + pooled >= 1), 2, result)
        outcome = tl.where(index == child, result, outcome)
        key = tl.min(waiting)
    return outcome, best


@triton.jit
def _chance(mass: tensor, total: tensor, d: tensor) -> tensor:
    return tl.where(mass > 0, tl.minimum(tl.div_rn(tl.div_rn(mass, total), d), 1.0), 0.0)


@triton.jit
def judge_sampled(
    residual: tl.tuple,
    z: tensor,
    waiting: tensor,
    outcome: tensor,
    table: tl.tuple,
    value: tensor,
    uniforms: tensor,
    uniform_stride: tensor,
    KIND: constexpr,
    K: constexpr,
    FROM_Q: constexpr,
    WIDTH: constexpr,
    GUIDED: constexpr,
) -> tuple:
    """Returns `outcome` with the accepted child's, the fresh column if there is none, and `spent`.

    BoundedTV goes on as if all were rejected, so that `spent` does not depend on the uniforms.
    """
    row = residual[0]
    weight = residual[1]
    marks = residual[2]
    index = tl.arange(0, waiting.shape[0])
    held = weigh(z, weight)
    if FROM_Q and WIDTH > 4096:  # q would not fit beside the row, so both are read in blocks
        held = tl.zeros((4096,), tl.float32)
    zero = tl.full((), 0.0, tl.float32)
    level = zero
    reach = zero + 1
    spent = zero
    key = tl.min(waiting)
    parent = key < NONE  # a leaf's row of draft_probs may hold anything
    if parent:
        clear(marks, WIDTH)
    if parent & FROM_Q:
        total, remaining = recount(residual, held, level, FROM_Q, WIDTH, GUIDED)
    else:
        total = total_weight(row, z, weight, WIDTH, GUIDED)
        remaining = zero
    counted = total
    sound = truth(remaining < INF)
    accepted = tl.full((), 0, tl.int1)
    key = tl.where(sound, key, NONE)

    while key < NONE:
        child, x, waiting = _pop(waiting, key)
        uniform = tl.load(uniforms + child.to(tl.int64) * uniform_stride)
        own, own_z, q = gather(residual, x, x >= 0, level, True, FROM_Q, GUIDED)
        key = tl.min(waiting)
        if (q > 0) | (not FROM_Q):
            d = tl.div_rn(q, remaining) if FROM_Q else zero + 1
            pooled = zero
            if K > 0:
                columns, listed, inside = lookup(table, x, x >= 0, WIDTH, K)
                masses = gather(residual, columns, inside, level, True, FROM_Q, GUIDED)[0]
                allowed = value
                if KIND == BOUNDED_TV:
                    allowed = d * tl.maximum(value - spent, 0.0) / tl.maximum(reach, 1e-30)
                pools = may_pool(row, x, own_z, weight[0], WIDTH, GUIDED)
                budget = tl.where(pools, budget_of(allowed, own, total, KIND), -1.0)
                pooled, members = pool(masses, listed, budget)
                members = members & (masses > 0)
            exact = _chance(own, total, d)
            chance = _chance(own + pooled, total, d)
            passes = truth(uniform < chance) & ~accepted
            outcome = tl.where(passes & (index == child), tl.where(uniform < exact, 1, 2), outcome)
            accepted = accepted | passes
            spent = spent + reach * (chance - exact)
            reach *= 1 - chance
            if accepted & ((KIND != BOUNDED_TV) | (key == NONE) | truth(reach == 0)):
                key = tl.full((), NONE, tl.int32)
            else:
                removes: constexpr = K > 0 and not (FROM_Q and KIND == BOUNDED_TV)
                tl.debug_barrier()  # every thread has read the marks
                mark(marks, x, REMOVED + DRAFTED, x >= 0)
                left = total - own
                if removes:
                    repeated = mark(marks, columns, REMOVED, members)
                    left -= tl.sum(tl.where(members & ~repeated, masses, 0.0))
                tl.debug_barrier()
                higher = level + total / remaining if FROM_Q else level
                if (left * 8 <= counted) | FROM_Q:  # or the difference would lose too many digits
                    left, remaining = recount(residual, held, higher, FROM_Q, WIDTH, GUIDED)
                    counted = left
                if left > 0:
                    total = left
                    level = higher
                else:  # rounding left nothing
                    tl.debug_barrier()
                    if removes:
                        restore(marks, columns, members)
                    restore(marks, x, truth(own > 0))
                    tl.debug_barrier()
                    counted = total

    fresh = tl.where(sound, 0, UNSOUND)
    if sound & ~accepted:
        goal = tl.load(uniforms) * total
        fresh = draw(residual, held, level, goal, parent, FROM_Q, WIDTH, GUIDED)
    return outcome, fresh, spent
