"""The best tokens under shared noise, and the walk along a tree that follows them."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core import hardware
from ..core.arguments import Drafts, Target
from ..core.outputs import empty_top, empty_verdict
from . import launch, ticket
from .node import NONE
from .noise import noise_key
from .pick import pick
from .row import INF, row_at, setting, valid_filters
from .tree import climb, rounds
from .verify import read_tree, write_verdict


@triton.jit
def _store(top: tl.tuple, k: tensor, first: tensor, columns: tensor, scores: tensor) -> None:
    """Fills this program's row of `top`, which is (tokens, scores)."""
    rank = tl.arange(0, columns.shape[0])
    at = tl.program_id(0).to(tl.int64) * k + rank
    tl.store(top[0] + at, tl.where(columns < 0, -1, first + columns), rank < k)
    tl.store(top[1] + at, scores, rank < k)


@triton.jit
def noisy_top_k_kernel(
    top: tl.tuple,
    k: tensor,
    rows: tensor,
    first: tensor,
    seeds: tensor,
    seed_stride: tensor,
    positions: tensor,
    position_strides: tl.tuple,
    cond: tensor,
    cond_strides: tl.tuple,
    uncond: tensor,
    uncond_strides: tl.tuple,
    scales: tensor,
    scale_stride: tensor,
    scale: tensor,
    temperatures: tensor,
    temperature_stride: tensor,
    temperature: tensor,
    top_ks: tensor,
    top_k_stride: tensor,
    top_k: tensor,
    top_ps: tensor,
    top_p_stride: tensor,
    top_p: tensor,
    K: constexpr,
    GUIDED: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64) // rows
    index = tl.program_id(0).to(tl.int64) % rows
    filters = (
        setting(scales, scale_stride, scale, request),
        setting(temperatures, temperature_stride, temperature, request),
        setting(top_ks, top_k_stride, top_k, request),
        setting(top_ps, top_p_stride, top_p, request),
    )
    position = tl.load(positions + request * position_strides[0] + index * position_strides[1])
    columns = tl.full((K,), -1, tl.int32)
    scores = tl.full((K,), -INF, tl.float32)
    if position >= 0:
        row = row_at(cond, cond_strides, uncond, uncond_strides, request, index, first, filters[0])
        key = noise_key(seeds + request * seed_stride, position.to(tl.int64))
        columns, scores = pick(row, filters, key, first, K, GUIDED, WIDTH, BLOCK)
    _store(top, k, first, columns, scores)


@triton.jit(do_not_specialize=["batch", "nodes", "max_depth", "max_children"])
def verify_with_noise_kernel(
    out: tensor,
    scratch: tensor,
    top: tl.tuple,
    keep: tensor,
    batch: tensor,
    nodes: tensor,
    first: tensor,
    max_depth: tensor,
    max_children: tensor,
    seeds: tensor,
    seed_stride: tensor,
    positions: tensor,
    position_stride: tensor,
    tokens: tensor,
    token_strides: tl.tuple,
    parents: tensor,
    parent_strides: tl.tuple,
    cond: tensor,
    cond_strides: tl.tuple,
    uncond: tensor,
    uncond_strides: tl.tuple,
    scales: tensor,
    scale_stride: tensor,
    scale: tensor,
    temperatures: tensor,
    temperature_stride: tensor,
    temperature: tensor,
    top_ks: tensor,
    top_k_stride: tensor,
    top_k: tensor,
    top_ps: tensor,
    top_p_stride: tensor,
    top_p: tensor,
    ROUNDS: constexpr,
    K: constexpr,
    GUIDED: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    """With `scratch`, a program a node; otherwise a program a request, which walks its path."""
    request = tl.program_id(0).to(tl.int64)
    own = tl.program_id(0) * 0
    if scratch is not None:
        request = request // nodes
        own = tl.program_id(0) % nodes
        seen = ticket.peek(scratch + request)
    filters = (
        setting(scales, scale_stride, scale, request),
        setting(temperatures, temperature_stride, temperature, request),
        setting(top_ks, top_k_stride, top_k, request),
        setting(top_ps, top_p_stride, top_p, request),
    )
    position = tl.load(positions + request * position_stride).to(tl.int64)
    index = tl.arange(0, 1 << ROUNDS)
    real = index < nodes
    wide = index.to(tl.int64)
    token = tl.load(tokens + request * token_strides[0] + wide * token_strides[1], real, other=-1)
    parent = index - 1
    if parents is not None:
        parents += request * parent_strides[0]
        parent = tl.load(parents + wide * parent_strides[1], real, other=-1)
    valid = valid_filters(filters, GUIDED) & (position >= 0)
    status, up, column, live = read_tree(
        token, parent, valid, nodes, first, max_depth, max_children, WIDTH, ROUNDS
    )
    depth = climb(up, (up < index).to(tl.int32), ROUNDS)[1]

    # For each node that is judged: its best column, and the first child that holds it.
    fresh = tl.zeros_like(index)
    heir = tl.full(index.shape, NONE, tl.int32)
    columns = tl.full((K,), -1, tl.int32)
    scores = tl.full((K,), -INF, tl.float32)
    node = tl.min(tl.where(live & (index == own) & (status == 0), index, NONE))
    while node < NONE:
        row = row_at(cond, cond_strides, uncond, uncond_strides, request, node, first, filters[0])
        ahead = tl.sum(tl.where(index == node, depth, 0))
        key = noise_key(seeds + request * seed_stride, position + ahead)
        columns, scores = pick(row, filters, key, first, K, GUIDED, WIDTH, BLOCK)
        best = tl.sum(tl.where(tl.arange(0, K) == 0, columns, 0))
        child = tl.min(tl.where((up == node) & (index > node) & (column == best), index, NONE))
        fresh = tl.where(index == node, best, fresh)
        heir = tl.where(index == node, child, heir)
        node = tl.where(scratch is None, child, NONE)
    if top is not None:
        _store(top, keep, first, columns, scores)

    last = own == 0
    if scratch is not None:
        results = (scratch + batch + request * nodes).to(tl.pointer_type(tl.int32)) + index
        tl.store(results, heir, index == own)
        tl.store(results + nodes, fresh, index == own)
        last = ticket.is_last(scratch + request, seen, nodes)
        heir = tl.load(results, last & real, NONE, cache_modifier=".cg")
        fresh = tl.load(results + nodes, last & real, 0, cache_modifier=".cg")
    if last:
        outcome = (tl.gather(heir, up, 0) == index).to(tl.int32)
        write_verdict(out, request, batch, nodes, first, status, up, column, outcome, fresh, ROUNDS)


def _options(target: Target, k: int) -> dict[str, Any]:
    sizes = {"K": triton.next_power_of_2(max(k, 1)), **launch.row_shape(target.hi - target.lo)}
    if sizes["BLOCK"] == 16384:  # or ptxas may spill the row to fit two programs a multiprocessor
        sizes["maxnreg"] = 255
    return sizes | {"GUIDED": target.uncond is not None, "enable_fp_fusion": False}


def noisy_top_k(target: Target, seeds: Tensor, positions: Tensor, k: int) -> list[Tensor]:
    top = empty_top(target, k)
    with launch.on_device(seeds):
        noisy_top_k_kernel[(positions.numel(),)](
            tuple(top),
            k,
            positions.shape[1],
            target.lo,
            seeds,
            seeds.stride(0),
            *launch.strided(positions, 2),
            *launch.target(target),
            **_options(target, k),
        )
    return top


def verify_with_noise(
    target: Target, drafts: Drafts, seeds: Tensor, position: Tensor, keep: int
) -> list[Tensor]:
    batch, nodes = drafts.tokens.shape
    out, *top = empty_verdict(target, keep)
    programs = batch
    scratch = None
    if keep or hardware.block_per_node(batch, nodes, out.device):
        programs = batch * nodes
        scratch = out.new_empty(batch * (nodes + 1))
    with launch.on_device(out):
        verify_with_noise_kernel[(programs,)](
            out,
            scratch,
            tuple(top) or None,
            keep,
            batch,
            nodes,
            target.lo,
            drafts.max_depth,
            drafts.max_children,
            seeds,
            seeds.stride(0),
            position,
            position.stride(0),
            *launch.strided(drafts.tokens, 2),
            *launch.strided(drafts.parents, 2),
            *launch.target(target),
            ROUNDS=rounds(nodes),
            **_options(target, keep),
        )
    return [out, *top]
