"""Bounded aggregation: the device code that `verify` shares, and a program a token.

`table` is (its address, its two strides, its rows, k, shift): row j and entry j mean column
j + shift. K is k rounded up to a power of two, or 0 for a rule that does not pool.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core import rules
from ..core.arguments import Pooling
from . import launch
from .row import INF, line, setting, truth

LANTERN_PP = constexpr(rules.LANTERN_PP)
BOUNDED_TV = constexpr(rules.BOUNDED_TV)


@triton.jit
def valid_budget(value: tensor, KIND: constexpr) -> tensor:
    return (value >= 1) & (value < INF) if KIND == LANTERN_PP else (value >= 0) & (value <= 1)


@triton.jit
def budget_of(value: tensor, own: tensor, total: tensor, KIND: constexpr) -> tensor:
    """For a first candidate of mass `own` out of `total`, chosen and not sampled."""
    return (value - 1) * own if KIND == LANTERN_PP else value * total


@triton.jit
def lookup(table: tl.tuple, column: tensor, allowed: tensor, width: tensor, K: constexpr) -> tuple:
    """[K] each: the neighbors' columns, which of them exist, and which are others of the row."""
    base, row_stride, stride, codes, k, shift = table
    code = column.to(tl.int64) - shift
    ranks = tl.arange(0, K).to(tl.int64)
    listed = (ranks < k) & truth(allowed) & (code >= 0) & (code < codes)
    entries = tl.load(base + code * row_stride + ranks * stride, listed, other=-1)
    inside = (entries >= 0) & (entries >= -shift) & (entries < width - shift) & (entries != code)
    return tl.where(inside, entries + shift, 0).to(tl.int32), listed, inside


@triton.jit
def pool(masses: tensor, listed: tensor, budget: tensor) -> tuple:
    """The mass and the members of the longest prefix that fits `budget`."""
    running = tl.cumsum(masses)
    members = listed & (running <= budget)
    return tl.max(tl.where(members, running, 0.0)), members


@triton.jit
def aggregate_kernel(
    mass: tensor,
    count: tensor,
    rows: tensor,
    candidates: tensor,
    width: tensor,
    probs: tensor,
    probs_strides: tl.tuple,
    tokens: tensor,
    token_strides: tl.tuple,
    values: tensor,
    value_stride: tensor,
    number: tensor,
    neighbors: tensor,
    neighbor_strides: tl.tuple,
    codes: tensor,
    k: tensor,
    shift: tensor,
    KIND: constexpr,
    K: constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    request = program // candidates // rows
    index = program // candidates % rows
    token = tl.load(line(tokens, token_strides, request, index, program % candidates))
    real = (token >= 0) & (token < width)
    probs = line(probs, probs_strides, request, index, 0)
    total = tl.load(probs + token.to(tl.int64) * probs_strides[2], real, other=0.0).to(tl.float32)
    value = setting(values, value_stride, number, request)
    size = 0
    if K > 0:
        table = (neighbors, neighbor_strides[0], neighbor_strides[1], codes, k, shift)
        columns, listed, inside = lookup(table, token, real, width, K)
        masses = tl.load(probs + columns.to(tl.int64) * probs_strides[2], inside, other=0.0)
        pooled, members = pool(masses.to(tl.float32), listed, budget_of(value, total, 1.0, KIND))
        total = total + pooled
        size = tl.sum(members.to(tl.int32))
    valid = valid_budget(value, KIND)
    tl.store(mass + program, tl.where(valid, total, float("nan")))
    tl.store(count + program, tl.where(valid, size, 0))


def table_arguments(neighbors: Tensor | None, stand_in: Tensor, shift: int) -> tuple[tuple, int]:
    """A kernel's arguments from `neighbors` to `shift`, and K."""
    if neighbors is None or neighbors.numel() == 0:
        return (stand_in, (0, 0), 0, 0, 0), 0
    codes, k = neighbors.shape
    return (neighbors, neighbors.stride(), codes, k, shift), max(32, triton.next_power_of_2(k))


def aggregate(probs: Tensor, tokens: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    mass = probs.new_empty(tokens.shape, dtype=torch.float32)
    count = probs.new_empty(tokens.shape, dtype=torch.int64)
    table, size = table_arguments(pooling.neighbors, tokens, pooling.offset)
    with launch.on_device(probs):
        aggregate_kernel[(tokens.numel(),)](
            mass,
            count,
            *tokens.shape[1:],
            probs.shape[2],
            probs,
            probs.stride(),
            tokens,
            tokens.stride(),
            *launch.setting(pooling.budget),
            *table,
            KIND=pooling.kind,
            K=size,
        )
    return mass, count
