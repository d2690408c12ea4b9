"""What a drafter does between two passes of its network, a program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core import checks
from . import launch

_ID_BITS = constexpr(checks.TOKEN_BITS)
_IDS = constexpr(checks.MAX_VOCABULARY - 1)


@triton.jit
def _keys(probs: tensor, stride: tensor, columns: tensor, WIDTH: constexpr) -> tensor:
    """The probability's bits, then the id reversed: no two are equal, and the lower id wins."""
    p = tl.load(probs + columns.to(tl.int64) * stride, columns < WIDTH, other=0.0)
    bits = tl.where(p > 0, p, 0.0).to(tl.int32, bitcast=True)
    return (bits.to(tl.int64) << _ID_BITS) + (_IDS - columns)


@triton.jit(do_not_specialize=["rows", "k"])
def likeliest_kernel(
    tokens: tensor,
    scores: tensor,
    probs: tensor,
    strides: tl.tuple,
    above: tensor,
    above_strides: tl.tuple,
    rows: tensor,
    k: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    request = program // rows
    row = program % rows
    span = tl.arange(0, BLOCK)
    probs += request * strides[0] + row * strides[1]
    so_far = 0.0
    if above is not None:
        so_far = tl.load(above + request * above_strides[0] + row * above_strides[1])
    held = _keys(probs, strides[2], span, WIDTH)
    previous = tl.full((), 1 << 62, tl.int64)
    for rank in range(k):
        best = tl.max(tl.where(held < previous, held, 0))
        for start in range(BLOCK, WIDTH, BLOCK):
            keys = _keys(probs, strides[2], start + span, WIDTH)
            best = tl.maximum(best, tl.max(tl.where(keys < previous, keys, 0)))
        score = tl.log((best >> _ID_BITS).to(tl.int32).to(tl.float32, bitcast=True)) + so_far
        possible = score > float("-inf")
        tl.store(tokens + program * k + rank, tl.where(possible, _IDS - (best & _IDS), -1))
        tl.store(scores + program * k + rank, tl.where(possible, score, float("-inf")))
        previous = best


def likeliest(probs: Tensor, above: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    batch, rows, width = probs.shape
    tokens = probs.new_empty((batch, rows, k), dtype=torch.int64)
    scores = probs.new_empty(tokens.shape)
    block = min(max(triton.next_power_of_2(width), 128), 16384)
    with launch.on_device(probs):
        likeliest_kernel[(batch * rows,)](
            tokens,
            scores,
            probs,
            probs.stride(),
            *launch.strided(above, 2),
            rows,
            k,
            width,
            block if block >= width else 4096,
            num_warps=min(max(block // 512, 4), 16),
        )
    return tokens, scores


@triton.jit
def _index(at: tensor, size: tensor) -> tensor:
    return tl.minimum(tl.maximum(tl.load(at).to(tl.int64), 0), size - 1)


@triton.jit(do_not_specialize=["entries", "vocabulary", "candidates", "known", "rows", "count"])
def gather_kernel(
    out: tensor,
    table: tensor,
    table_strides: tl.tuple,
    ids: tensor,
    tokens: tensor,
    token_strides: tl.tuple,
    picks: tensor,
    pick_strides: tl.tuple,
    states: tensor,
    state_strides: tl.tuple,
    parents: tensor,
    parent_strides: tl.tuple,
    entries: tensor,
    vocabulary: tensor,
    candidates: tensor,
    known: tensor,
    rows: tensor,
    count: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = program // count
    m = program % count
    request = row // rows
    columns = tl.arange(0, BLOCK).to(tl.int64)
    pick = _index(picks + request * pick_strides[0] + m * pick_strides[1], candidates)
    token = _index(tokens + request * token_strides[0] + pick * token_strides[1], vocabulary)
    table += _index(ids + token, entries) * table_strides[0]
    parent = _index(parents + request * parent_strides[0] + m * parent_strides[1], known)
    states += row * state_strides[0] + parent * state_strides[1]
    inside = columns < WIDTH
    out = out + program * 2 * WIDTH + columns
    tl.store(out, tl.load(table + columns * table_strides[1], inside), inside)
    tl.store(out + WIDTH, tl.load(states + columns * state_strides[2], inside), inside)


def gather_inputs(
    table: Tensor, ids: Tensor, tokens: Tensor, picks: Tensor, states: Tensor, parents: Tensor
) -> Tensor:
    rows, known, width = states.shape
    batch, count = picks.shape
    out = states.new_empty((rows, count, 2 * width))
    with launch.on_device(states):
        gather_kernel[(rows * count,)](
            out,
            table,
            table.stride(),
            ids.contiguous(),
            tokens,
            tokens.stride(),
            picks,
            picks.stride(),
            states,
            states.stride(),
            parents,
            parents.stride(),
            len(table),
            len(ids),
            tokens.shape[1],
            known,
            rows // batch,
            count,
            width,
            triton.next_power_of_2(width),
        )
    return out
