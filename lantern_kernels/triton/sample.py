"""Draws without replacement, a program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch
from .row import INF, line


@triton.jit
def _scan_for(masses: tensor, start: tensor, goal: tensor, state: tl.tuple) -> tuple:
    """One block of an inverse-CDF draw. `state` is (mass so far, first id past goal, last id)."""
    columns = start + tl.arange(0, masses.shape[0])
    past = (masses > 0) & (state[0] + tl.cumsum(masses) > goal)
    first = tl.minimum(state[1], tl.min(tl.where(past, columns, 1 << 30)))
    last = tl.maximum(state[2], tl.max(tl.where(masses > 0, columns, -1)))
    return state[0] + tl.sum(masses), first, last


@triton.jit
def _load(probs: tensor, stride: tensor, columns: tensor, WIDTH: constexpr) -> tensor:
    p = tl.load(probs + columns.to(tl.int64) * stride, columns < WIDTH, other=0.0).to(tl.float32)
    return tl.where((p > 0) & (p < INF), p * 2.0**64, 0.0)  # lifted clear of the denormals


@triton.jit
def _left(
    probs: tensor,
    stride: tensor,
    held: tensor,
    start: tensor,
    out: tensor,
    drawn: tensor,
    WIDTH: constexpr,
) -> tensor:
    """A block's weights without the `drawn` tokens in `out`."""
    weights = held
    if held.shape[0] < WIDTH:
        columns = start + tl.arange(0, held.shape[0])
        weights = _load(probs, stride, columns, WIDTH)
        for earlier in range(drawn):
            weights = tl.where(columns == tl.load(out + earlier), 0.0, weights)
    return weights


@triton.jit
def sample_kernel(
    out: tensor,
    rows: tensor,
    draws: tensor,
    probs: tensor,
    strides: tl.tuple,
    uniforms: tensor,
    uniform_strides: tl.tuple,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    request = program // rows
    index = program % rows
    probs = line(probs, strides, request, index, 0)
    out = out + program * draws
    held = _load(probs, strides[2], tl.arange(0, BLOCK), WIDTH)
    for drawn in range(draws):
        total = 0.0
        for start in range(0, WIDTH, BLOCK):
            total += tl.sum(_left(probs, strides[2], held, start, out, drawn, WIDTH))
        goal = total * tl.load(line(uniforms, uniform_strides, request, index, drawn))
        below = 0.0
        first = 1 << 30
        last = -1
        for start in range(0, WIDTH, BLOCK):
            weights = _left(probs, strides[2], held, start, out, drawn, WIDTH)
            below, first, last = _scan_for(weights, start, goal, (below, first, last))
        token = tl.minimum(first, last)
        held = tl.where(tl.arange(0, BLOCK) == token, 0.0, held)
        tl.store(out + drawn, token)
        tl.debug_barrier()


def sample(probs: Tensor, uniforms: Tensor) -> Tensor:
    batch, rows, draws = uniforms.shape
    out = probs.new_empty(uniforms.shape, dtype=torch.int64)
    with launch.on_device(probs):
        sample_kernel[(batch * rows,)](
            out,
            rows,
            draws,
            probs,
            probs.stride(),
            uniforms,
            uniforms.stride(),
            **launch.row_shape(probs.shape[2]),
        )
    return out
