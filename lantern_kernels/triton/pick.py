"""A row's best tokens under shared noise.

Noise is expensive, and few tokens can win. So the row is dealt out to lanes, every token gets only
a ceiling on its score, and each lane scores the token with its highest. A lane's other tokens are
scored only if its second ceiling leaves one of them a chance.

A *key* is an int64 in the order of (score, lower column). `scoring` is (the row, its highest z,
the filters' floor, 1 / temperature, whether there is noise, the noise's key, the first token).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .filters import from_rank, softmax, to_rank
from .node import UNSOUND
from .noise import gumbel, gumbel_ceiling
from .row import FLT_MAX, INF, guide, read, truth, valid_filters

_LOW_WORD = constexpr(2**31 - 1)


@triton.jit
def _key(scores: tensor, columns: tensor) -> tensor:
    rank = to_rank(tl.where(scores == 0, 0.0, scores))  # -0 ties with 0
    return (rank.to(tl.int64) << 32) + (_LOW_WORD - columns)


@triton.jit
def _no_keys(like: tensor) -> tensor:
    """The highest key that a score of -inf can have."""
    return _key(tl.full(like.shape, -INF, tl.float32), tl.zeros(like.shape, tl.int32))


@triton.jit
def _score(
    scoring: tl.tuple, columns: tensor, CEILING: constexpr, WIDTH: constexpr, GUIDED: constexpr
) -> tensor:
    """The scores, or their ceilings: rounding is monotonic, so the noise's ceiling gives one."""
    row, peak, floor, rate, sampling, noise_key, first = scoring
    z = guide(row, columns, columns < WIDTH, GUIDED)[0]
    scores = tl.where(z >= floor, (z - peak) * rate, -INF)
    if sampling:
        if CEILING:
            scores += gumbel_ceiling(noise_key, first + columns)
        else:
            scores += gumbel(noise_key, first + columns)
    return scores


@triton.jit
def _merge(best: tensor, keys: tensor) -> tensor:
    """The highest of both, in descending order as `best` is."""
    rank = tl.arange(0, best.shape[0])
    top = tl.max(keys)
    while top > tl.min(best):
        above = tl.gather(best, tl.maximum(rank - 1, 0), 0)
        best = tl.maximum(best, tl.where(rank == 0, top, tl.minimum(top, above)))
        top = tl.max(tl.where(keys < top, keys, _no_keys(keys)))
    return best


@triton.jit
def _best_keys(
    scoring: tl.tuple, K: constexpr, LANES: constexpr, WIDTH: constexpr, GUIDED: constexpr
) -> tensor:
    lanes = tl.arange(0, LANES)
    leaders = lanes
    highest = tl.full((LANES,), -INF, tl.float32)
    second = highest
    for start in tl.range(0, WIDTH, LANES, loop_unroll_factor=2):
        ceilings = _score(scoring, start + lanes, True, WIDTH, GUIDED)
        leaders = tl.where(ceilings > highest, start + lanes, leaders)
        second = tl.maximum(second, tl.minimum(highest, ceilings))
        highest = tl.maximum(highest, ceilings)
    keys = _key(_score(scoring, leaders, False, WIDTH, GUIDED), leaders)
    best = _merge(_no_keys(tl.arange(0, K)), keys)

    if LANES < WIDTH:
        hopes = _key(second, lanes)  # a lane's number is its lowest column
        hope = tl.max(hopes)
        while hope > tl.min(best):
            lane = _LOW_WORD - hope.to(tl.int32)
            leader = tl.sum(tl.where(lanes == lane, leaders, 0))
            for start in range(0, WIDTH, 128 * LANES):
                others = start + lane + tl.arange(0, 128) * LANES
                scores = _score(scoring, others, False, WIDTH, GUIDED)
                best = _merge(best, _key(tl.where(others == leader, -INF, scores), others))
            hope = tl.max(tl.where(hopes < hope, hopes, _no_keys(hopes)))
    return best


@triton.jit
def pick(
    row: tl.tuple,
    filters: tl.tuple,
    noise_key: tl.tuple,
    first: tensor,
    K: constexpr,
    GUIDED: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> tuple:
    """The K best columns and their scores. K is a power of two."""
    LANES: constexpr = BLOCK if BLOCK < 1024 else 1024
    columns = tl.full((K,), UNSOUND, tl.int32)
    scores = tl.full((K,), float("nan"), tl.float32)
    held, low, high, sound = read(row, WIDTH, BLOCK, GUIDED)
    if sound & valid_filters(filters, GUIDED):
        floor = softmax(row, held, low, high, filters, WIDTH, GUIDED)[2]
        sampling = truth(filters[1] > 0)
        rate = tl.minimum(tl.div_rn(1.0, tl.where(sampling, filters[1], 1.0)), FLT_MAX)
        scoring = (row, high, floor, rate, sampling, noise_key, first)
        keys = _best_keys(scoring, K, LANES, WIDTH, GUIDED)
        scores = from_rank((keys >> 32).to(tl.int32))
        columns = tl.where(scores > -INF, _LOW_WORD - keys.to(tl.int32), UNSOUND)
    return columns, scores
