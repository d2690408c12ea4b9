"""Jacobi decoding's coupling, a program for each entry of the new window.

It uses no tuple, so that Triton 3.0 builds it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch


@triton.jit
def _block(row: tensor, step: tensor, columns: tensor, WIDTH: constexpr) -> tensor:
    return tl.load(row + columns.to(tl.int64) * step, columns < WIDTH, other=0.0)


@triton.jit
def _clamp(x: tensor, most: tensor) -> tensor:
    return tl.minimum(tl.maximum(x, 0), most).to(tl.int32)


@triton.jit
def _redraw(
    p: tensor,
    p_step: tensor,
    q: tensor,
    q_step: tensor,
    subtract: tensor,
    goal: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> tensor:
    """The first id at which p, or the positive part of p - q, sums to more than `goal`."""
    below = 0.0
    first = WIDTH - 1
    last = 0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mass = _block(p, p_step, columns, WIDTH)
        mass = tl.maximum(mass - tl.where(subtract, _block(q, q_step, columns, WIDTH), 0.0), 0.0)
        past = (mass > 0) & (below + tl.cumsum(mass) > goal)
        first = tl.minimum(first, tl.min(tl.where(past, columns, WIDTH)))
        last = tl.maximum(last, tl.max(tl.where(mass > 0, columns, 0)))
        below += tl.sum(mass)
    return tl.minimum(first, last)


@triton.jit(do_not_specialize=["nodes"])
def couple_kernel(
    tokens: tensor,
    probs: tensor,
    nodes: tensor,
    p: tensor,
    p_stride: tensor,
    p_row_stride: tensor,
    p_step: tensor,
    q: tensor,
    q_stride: tensor,
    q_row_stride: tensor,
    q_step: tensor,
    guess: tensor,
    guess_stride: tensor,
    guess_step: tensor,
    uniforms: tensor,
    uniform_stride: tensor,
    uniform_row_stride: tensor,
    uniform_step: tensor,
    temperature: tensor,
    shift: tensor,
    fill: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    request = program // nodes
    source = program % nodes
    if shift is not None:
        source += _clamp(tl.load(shift + request), nodes)
    entry = tl.minimum(source, nodes - 1)
    span = tl.arange(0, BLOCK)
    p += request * p_stride + entry * p_row_stride
    q += request * q_stride + entry * q_row_stride
    uniforms += request * uniform_stride + entry * uniform_row_stride

    total = 0.0
    left = 0.0
    peak = -1.0
    best = 0
    for start in range(0, WIDTH, BLOCK):
        mass = _block(p, p_step, start + span, WIDTH)
        total += tl.sum(mass)
        left += tl.sum(tl.maximum(mass - _block(q, q_step, start + span, WIDTH), 0.0))
        most = tl.max(mass)
        best = tl.where(most > peak, start + tl.min(tl.where(mass == most, span, BLOCK)), best)
        peak = tl.maximum(peak, most)

    token = _clamp(tl.load(guess + request * guess_stride + entry * guess_step), WIDTH - 1)
    proposed = _block(q, q_step, token, WIDTH)
    passes = tl.load(uniforms + uniform_step) * proposed < _block(p, p_step, token, WIDTH)
    if tl.load(temperature + request) == 0:
        token = _clamp(best, WIDTH - 1)
    elif tl.where((proposed > 0) & passes, False, True):
        subtract = tl.where((proposed > 0) & (left > 0), True, False)
        goal = tl.load(uniforms) * tl.where(subtract, left, total)
        token = _redraw(p, p_step, q, q_step, subtract, goal, WIDTH, BLOCK)
    sound = tl.where(total > 0, True, False)
    token = tl.where(sound, token, 0)
    if fill is not None:
        token = tl.where(source >= nodes, _clamp(tl.load(fill + program), WIDTH - 1), token)

    tl.store(tokens + program, token)
    for start in range(0, WIDTH, BLOCK):
        columns = start + span
        certain = (columns == token).to(tl.float32)
        mass = tl.where(sound & (source < nodes), _block(p, p_step, columns, WIDTH), certain)
        tl.store(probs + program * WIDTH + columns, mass, columns < WIDTH)


def couple(
    p: Tensor,
    q: Tensor,
    guess: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
    shift: Tensor | None,
    fill: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch, nodes, width = p.shape
    tokens = p.new_empty(guess.shape, dtype=torch.int64)
    probs = p.new_empty(p.shape)
    dense = (None if x is None else x.contiguous() for x in (temperature, shift, fill))
    with launch.on_device(p):
        couple_kernel[(batch * nodes,)](
            tokens,
            probs,
            nodes,
            p,
            *p.stride(),
            q,
            *q.stride(),
            guess,
            *guess.stride(),
            uniforms,
            *uniforms.stride(),
            *dense,
            width,
            min(max(triton.next_power_of_2(width), 128), 4096),
            num_warps=8,
        )
    return tokens, probs
