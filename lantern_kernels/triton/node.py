"""Judging one node's children.

`waiting` [N] holds node * 2^18 + column for each child, so that one minimum finds the next child
and its draft, and NONE elsewhere. An outcome is 0 (rejected), 1, or 2 (needed pooled mass).

As in csrc/cuda/residual.cuh, the residual is max(weight - level * q, 0) with some tokens removed.
`state` is (marks, q, q's stride), where a token's mark is a byte of REMOVED and DRAFTED.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .aggregate import BOUNDED_TV, budget_of, lookup, pool
from .row import INF, block_at, guide, scan_for, total_weight, truth, weigh

NONE, COLUMN_BITS, UNSOUND = constexpr(1 << 30), constexpr(18), constexpr(-1)
_COLUMN, _REMOVED, _DRAFTED = constexpr((1 << 18) - 1), constexpr(1), constexpr(2)
_LIFT = constexpr(2.0**64)  # keeps `level` finite when only denormal probabilities are left


@triton.jit
def _pop(waiting: tensor, key: tensor) -> tuple:
    """The child and column in `key`, and `waiting` without any sibling that drafts the same."""
    column = key & _COLUMN
    return key >> COLUMN_BITS, column, tl.where((waiting & _COLUMN) == column, NONE, waiting)


@triton.jit
def judge_greedy(
    row: tl.tuple, held: tensor, weight: tl.tuple, waiting: tensor, outcome: tensor,
    table: tl.tuple, value: tensor,
    KIND: constexpr, K: constexpr, WIDTH: constexpr, GUIDED: constexpr,
) -> tuple:  # fmt: skip
    """Returns `outcome` with every child's, and the argmax."""
    index, best = tl.arange(0, waiting.shape[0]), tl.full((), NONE, tl.int32)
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
            columns, listed, inside = lookup(table, x, z > -INF, WIDTH, K)
            others = guide(row, columns, inside, GUIDED)[0]
            own = weigh(z, weight)
            pooled = pool(weigh(others, weight), listed, budget_of(value, own, total, KIND))[0]
            result = tl.where((x != best) & (pooled > 0) & (own + pooled >= 1), 2, result)
        outcome = tl.where(index == child, result, outcome)
        key = tl.min(waiting)
    return outcome, best


@triton.jit
def _residual(
    weights: tensor,
    columns: tensor,
    inside: tensor,
    state: tl.tuple,
    level: tensor,
    FROM_Q: constexpr,
) -> tuple:
    """The residual, the marks and the lifted q (or 0) at `columns`."""
    marks = tl.load(state[0] + columns, inside, other=0)
    q = tl.zeros_like(weights)
    if FROM_Q:
        q = tl.load(state[1] + columns.to(tl.int64) * state[2], inside, other=0.0).to(tl.float32)
        q *= _LIFT
        weights = tl.maximum(weights - level * q, 0.0)
    return tl.where((marks & _REMOVED) != 0, 0.0, weights), marks, q


@triton.jit
def _recount(
    row: tl.tuple, held: tensor, weight: tl.tuple, state: tl.tuple, level: tensor,
    FROM_Q: constexpr, WIDTH: constexpr, GUIDED: constexpr,
) -> tuple:  # fmt: skip
    """The residual's total, and q's over undrafted tokens: infinite if q is no distribution."""
    tl.debug_barrier()  # other threads wrote the marks
    total, remaining = 0.0, 0.0
    for start in range(0, WIDTH, held.shape[0]):
        columns = start + tl.arange(0, held.shape[0])
        weights = weigh(block_at(row, held, start, WIDTH, GUIDED), weight)
        r, marks, q = _residual(weights, columns, columns < WIDTH, state, level, FROM_Q)
        total += tl.sum(r)
        if FROM_Q:
            remaining += tl.sum(tl.where(q >= 0, tl.where((marks & _DRAFTED) != 0, 0.0, q), INF))
    return total, remaining


@triton.jit
def _chance(mass: tensor, total: tensor, d: tensor) -> tensor:
    return tl.where(mass > 0, tl.minimum(tl.div_rn(tl.div_rn(mass, total), d), 1.0), 0.0)


@triton.jit
def judge_sampled(
    row: tl.tuple, held: tensor, weight: tl.tuple, waiting: tensor, outcome: tensor,
    table: tl.tuple, value: tensor, state: tl.tuple, uniforms: tensor, uniform_stride: tensor,
    KIND: constexpr, K: constexpr, FROM_Q: constexpr, WIDTH: constexpr, GUIDED: constexpr,
) -> tuple:  # fmt: skip
    """Returns `outcome` with the accepted child's, and the fresh column if there is none."""
    index, span = tl.arange(0, waiting.shape[0]), tl.arange(0, held.shape[0])
    tl.debug_barrier()  # the node before may still be reading its marks
    for start in range(0, WIDTH, held.shape[0]):
        tl.store(state[0] + start + span, 0, start + span < WIDTH)
    zero = tl.full((), 0.0, tl.float32)
    level, reach, spent = zero, zero + 1, zero
    key = tl.min(waiting)
    leaf = key == NONE  # its row of draft_probs may hold anything
    if leaf | (not FROM_Q):
        tl.debug_barrier()
        total, remaining = total_weight(row, held, weight, WIDTH, GUIDED), zero
    else:
        total, remaining = _recount(row, held, weight, state, level, FROM_Q, WIDTH, GUIDED)
    sound, accepted = remaining < INF, tl.full((), 0, tl.int1)

    while (key < NONE) & sound & ~accepted:
        child, x, waiting = _pop(waiting, key)
        z = guide(row, x, x >= 0, GUIDED)[0]
        own, _, q = _residual(weigh(z, weight), x, x >= 0, state, level, FROM_Q)
        if (q > 0) | (not FROM_Q):
            d = tl.div_rn(q, remaining) if FROM_Q else q + 1
            pooled = 0.0
            if K > 0:
                columns, listed, inside = lookup(table, x, z > -INF, WIDTH, K)
                others = guide(row, columns, inside, GUIDED)[0]
                found = _residual(weigh(others, weight), columns, inside, state, level, FROM_Q)
                masses, marks = found[0], found[1]
                allowed = value
                if KIND == BOUNDED_TV:
                    allowed = d * tl.maximum(value - spent, 0.0) / tl.maximum(reach, 1e-30)
                pooled, members = pool(masses, listed, budget_of(allowed, own, total, KIND))
                removed = members & (masses > 0) & (columns != x)
            exact, chance = _chance(own, total, d), _chance(own + pooled, total, d)
            uniform = tl.load(uniforms + child.to(tl.int64) * uniform_stride)
            accepted = truth(uniform < chance)
            outcome = tl.where(
                accepted & (index == child), tl.where(uniform < exact, 1, 2), outcome
            )
            if ~accepted:
                spent += reach * (chance - exact)
                reach *= 1 - chance
                removes: constexpr = K > 0 and not (FROM_Q and KIND == BOUNDED_TV)
                tl.debug_barrier()  # every thread has read the marks
                if removes:
                    tl.store(state[0] + columns, marks | _REMOVED, removed)
                tl.store(state[0] + x, _REMOVED + _DRAFTED)
                higher = level + total / remaining if FROM_Q else level
                left, remaining = _recount(row, held, weight, state, higher, FROM_Q, WIDTH, GUIDED)
                if left > 0:
                    total, level = left, higher
                else:  # rounding left nothing
                    tl.debug_barrier()
                    if removes:
                        tl.store(state[0] + columns, marks, removed)
                    tl.store(state[0] + x, _DRAFTED, own > 0)
                    tl.debug_barrier()
        key = tl.min(waiting)

    fresh = tl.where(sound, 0, UNSOUND)
    if sound & ~accepted:
        goal = tl.load(uniforms) * total
        below, first, last = 0.0, tl.full((), NONE, tl.int32), -1
        for start in range(0, WIDTH, held.shape[0]):
            weights = weigh(block_at(row, held, start, WIDTH, GUIDED), weight)
            wanted = (start + span < WIDTH) & ~leaf
            r = _residual(weights, start + span, wanted, state, level, FROM_Q)[0]
            below, first, last = scan_for(r, start, goal, (below, first, last))
        fresh = tl.minimum(first, last)
    return outcome, fresh
