"""Launches csrc/cpu/linear.cpp and csrc/cpu/layers.cpp."""

import torch
from torch import Tensor

from .extension import native


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)
    weight = weight if weight.stride(1) == 1 else weight.contiguous()
    native.linear(x=x.contiguous(), weight=weight, bias=bias, out=out)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(x, weight, bias, x.dtype)


def linear_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(x, weight, bias, torch.float32)


def add_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> list[Tensor]:
    x = x.contiguous()
    weight = weight.contiguous()
    total = None
    normed = torch.empty_like(x)
    if change is not None:
        change = change.contiguous()
        total = torch.empty_like(x)
    native.add_norm(x=x, change=change, weight=weight, eps=eps, normed=normed, total=total)
    return [normed] if total is None else [normed, total]


def swiglu(x: Tensor) -> Tensor:
    *rows, columns = x.shape
    out = x.new_empty(*rows, columns // 2)
    native.swiglu(x=x.contiguous(), out=out)
    return out


def gelu(x: Tensor, tanh: bool) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    native.gelu(x=x, out=out, tanh=tanh)
    return out
