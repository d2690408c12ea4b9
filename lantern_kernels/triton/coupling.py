"""Jacobi decoding's coupling, a program for each entry of the new window."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch


@triton.jit
def _block(row: tl.tuple, columns: tensor, WIDTH: constexpr) -> tensor:
    """`row` is (its address, its stride)."""
    return tl.load(row[0] + columns.to(tl.int64) * row[1], columns < WIDTH, other=0.0)


@triton.jit
def _clamp(x: tensor, most: tensor) -> tensor:
    return tl.minimum(tl.maximum(x, 0), most).to(tl.int32)


@triton.jit
def _redraw(
    p: tl.tuple, q: tl.tuple, subtract: tensor, goal: tensor, WIDTH: constexpr, BLOCK: constexpr
) -> tensor:
    """The first id at which p, or the positive part of p - q, sums to more than `goal`."""
    below, first, last = 0.0, WIDTH - 1, 0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mass = _block(p, columns, WIDTH)
        mass = tl.maximum(mass - tl.where(subtract, _block(q, columns, WIDTH), 0.0), 0.0)
        past = (mass > 0) & (below + tl.cumsum(mass) > goal)
        first = tl.minimum(first, tl.min(tl.where(past, columns, WIDTH)))
        last = tl.maximum(last, tl.max(tl.where(mass > 0, columns, 0)))
        below += tl.sum(mass)
    return tl.minimum(first, last)


@triton.jit(do_not_specialize=["nodes"])
def couple_kernel(
    tokens: tensor, probs: tensor, nodes: tensor,
    new: tensor, new_strides: tl.tuple, old: tensor, old_strides: tl.tuple,
    guess: tensor, guess_strides: tl.tuple, uniforms: tensor, uniform_strides: tl.tuple,
    temperature: tensor, shift: tensor, fill: tensor, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    request, source = program // nodes, program % nodes
    if shift is not None:
        source += _clamp(tl.load(shift + request), nodes)
    entry, span = tl.minimum(source, nodes - 1), tl.arange(0, BLOCK)
    p = (new + request * new_strides[0] + entry * new_strides[1], new_strides[2])
    q = (old + request * old_strides[0] + entry * old_strides[1], old_strides[2])
    uniforms += request * uniform_strides[0] + entry * uniform_strides[1]

    total, left, peak, best = 0.0, 0.0, -1.0, 0
    for start in range(0, WIDTH, BLOCK):
        mass = _block(p, start + span, WIDTH)
        total += tl.sum(mass)
        left += tl.sum(tl.maximum(mass - _block(q, start + span, WIDTH), 0.0))
        most = tl.max(mass)
        best = tl.where(most > peak, start + tl.min(tl.where(mass == most, span, BLOCK)), best)
        peak = tl.maximum(peak, most)

    token = _clamp(
        tl.load(guess + request * guess_strides[0] + entry * guess_strides[1]), WIDTH - 1
    )
    proposed = _block(q, token, WIDTH)
    passes = tl.load(uniforms + uniform_strides[2]) * proposed < _block(p, token, WIDTH)
    if tl.load(temperature + request) == 0:
        token = _clamp(best, WIDTH - 1)
    elif tl.where((proposed > 0) & passes, False, True):
        subtract = tl.where((proposed > 0) & (left > 0), True, False)
        goal = tl.load(uniforms) * tl.where(subtract, left, total)
        token = _redraw(p, q, subtract, goal, WIDTH, BLOCK)
    sound = tl.where(total > 0, True, False)
    token = tl.where(sound, token, 0)
    if fill is not None:
        token = tl.where(source >= nodes, _clamp(tl.load(fill + program), WIDTH - 1), token)

    tl.store(tokens + program, token)
    for start in range(0, WIDTH, BLOCK):
        columns = start + span
        certain = (columns == token).to(tl.float32)
        mass = tl.where(sound & (source < nodes), _block(p, columns, WIDTH), certain)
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
    tokens, probs = p.new_empty(guess.shape, dtype=torch.int64), p.new_empty(p.shape)
    dense = (None if x is None else x.contiguous() for x in (temperature, shift, fill))
    with launch.on_device(p):
        couple_kernel[(batch * nodes,)](
            tokens, probs, nodes, p, p.stride(), q, q.stride(), guess, guess.stride(),
            uniforms, uniforms.stride(), *dense,
            width, min(max(triton.next_power_of_2(width), 128), 4096), num_warps=8,
        )  # fmt: skip
    return tokens, probs
