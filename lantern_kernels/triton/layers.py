"""A Llama model's norm, a program for each row, its activation, and its head."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch


@triton.jit
def add_norm_kernel(
    x: tensor,
    change: tensor,
    weight: tensor,
    normed: tensor,
    total: tensor,
    eps: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside).to(tl.float32)
    if change is not None:  # the norm reads the sum as rounded, as the next layer will
        summed = (row + tl.load(change + at, inside, other=0.0).to(tl.float32)).to(
            x.dtype.element_ty
        )
        tl.store(total + at, summed, inside)
        row = summed.to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(normed + at, row * scale * gain, inside)


def add_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> list[Tensor]:
    x = x.contiguous()
    width = x.shape[-1]
    total = None
    normed = torch.empty_like(x)
    if change is not None:
        change = change.contiguous()
        total = torch.empty_like(x)
    if x.numel():
        block = triton.next_power_of_2(width)
        with launch.on_device(x):
            add_norm_kernel[(x.numel() // width,)](
                x,
                change,
                weight.contiguous(),
                normed,
                total,
                eps,
                width,
                block,
                num_warps=min(max(block // 256, 1), 16),
            )
    return [normed] if total is None else [normed, total]


@triton.jit
def swiglu_kernel(x: tensor, out: tensor, INNER: constexpr, BLOCK: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < INNER
    x += 2 * row * INNER + columns
    gate = tl.load(x, inside).to(tl.float32)
    up = tl.load(x + INNER, inside).to(tl.float32)
    tl.store(out + row * INNER + columns, gate / (1 + tl.exp(-gate)) * up, inside)


def swiglu(x: Tensor) -> Tensor:
    inner = x.shape[-1] // 2
    block = 1024
    out = x.new_empty((*x.shape[:-1], inner))
    if out.numel():
        with launch.on_device(x):
            grid = out.numel() // inner, triton.cdiv(inner, block)
            swiglu_kernel[grid](x.contiguous(), out, inner, block)
    return out


@triton.jit(do_not_specialize=["count"])
def linear_float32_kernel(
    x: tensor,
    weight: tensor,
    bias: tensor,
    out: tensor,
    count: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    TILE: constexpr,
    STEP: constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, INPUTS, STEP):
        across = first + tl.arange(0, STEP)[None, :]
        down = first + tl.arange(0, STEP)[:, None]
        left = tl.load(x + rows * INPUTS + across, (rows < count) & (across < INPUTS), other=0.0)
        inside = (columns < OUTPUTS) & (down < INPUTS)
        right = tl.load(weight + columns * INPUTS + down, inside, other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns, sums, (rows < count) & (columns < OUTPUTS))


def linear_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Before torch 2.8, cuBLAS's product could only give its sums rounded to 16 bits."""
    if x.is_cpu and x.dtype == torch.bfloat16:  # the interpreter's bf16 products are wrong
        return linear_float32(x.float(), weight.float(), None if bias is None else bias.float())
    outputs, inputs = weight.shape
    count = math.prod(x.shape[:-1])
    out = x.new_empty((*x.shape[:-1], outputs), dtype=torch.float32)
    tile = 64
    if out.numel():
        with launch.on_device(x):
            # Rows come first, so that programs which read the same weights run together.
            linear_float32_kernel[triton.cdiv(count, tile), triton.cdiv(outputs, tile)](
                x.contiguous(),
                weight.contiguous(),
                None if bias is None else bias.contiguous(),
                out,
                count,
                outputs,
                inputs,
                tile,
                64 if x.element_size() == 2 else 16,
            )
    return out
