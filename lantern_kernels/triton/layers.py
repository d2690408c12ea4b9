"""A Llama block's norm, a program for each row, and its activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch


@triton.jit
def add_norm_kernel(
    x: tensor, change: tensor, weight: tensor, normed: tensor, total: tensor, eps: tensor,
    WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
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
    x, width, total = x.contiguous(), x.shape[-1], None
    normed = torch.empty_like(x)
    if change is not None:
        change, total = change.contiguous(), torch.empty_like(x)
    if x.numel():
        block = triton.next_power_of_2(width)
        with launch.on_device(x):
            add_norm_kernel[(x.numel() // width,)](
                x, change, weight.contiguous(), normed, total, eps, width, block,
                num_warps=min(max(block // 256, 1), 16),
            )  # fmt: skip
    return [normed] if total is None else [normed, total]


@triton.jit
def swiglu_kernel(x: tensor, out: tensor, INNER: constexpr, BLOCK: constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < INNER
    x += 2 * row * INNER + columns
    gate, up = tl.load(x, inside).to(tl.float32), tl.load(x + INNER, inside).to(tl.float32)
    tl.store(out + row * INNER + columns, gate / (1 + tl.exp(-gate)) * up, inside)


def swiglu(x: Tensor) -> Tensor:
    inner, block = x.shape[-1] // 2, 1024
    out = x.new_empty((*x.shape[:-1], inner))
    if out.numel():
        with launch.on_device(x):
            grid = out.numel() // inner, triton.cdiv(inner, block)
            swiglu_kernel[grid](x.contiguous(), out, inner, block)
    return out
