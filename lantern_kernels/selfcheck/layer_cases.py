"""A case for each of a model's layer operations."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import convolution, layers
from ..ops.packing import PackedWeight
from ..ops.rotation import HeadNorms, Rotary, Rotation
from ..reference import packing
from .case import Case, Sizes


def linear(backend: str, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return layers.linear(x, weight, bias, backend=backend)


def _product(s: Sizes) -> tuple[Tensor, ...]:
    width = s.heads * s.head_width + 5
    return s.normal(2 * s.batch + 1, width), s.normal(3 * width, width), s.normal(3 * width)


def linear_float32(backend: str, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return layers.linear(x, weight, bias, out_dtype=torch.float32, backend=backend)


def _head(s: Sizes) -> tuple[Tensor, ...]:
    width = s.heads * s.head_width
    outputs = s.codes + 3
    return s.normal(s.batch, s.nodes, width), s.normal(outputs, width), s.normal(outputs)


def packed_linear(backend: str, x: Tensor, floats: Tensor, integers: Tensor, scales: Tensor) -> Any:
    """A product in the dtype of `x`, and one in int16."""
    shape = (scales.shape[0], x.shape[1])
    return (
        layers.linear(x, PackedWeight(floats, None, shape), backend=backend),
        layers.linear(x.float(), PackedWeight(integers, scales, shape), scales, backend=backend),
    )


def _packed_product(s: Sizes) -> tuple[Any, ...]:
    """Narrow, since the reference does not round `x` to int16, and that errs more in wide rows."""
    weight = s.normal(s.heads * s.head_width + 5, 37)
    floats, _ = packing.pack(weight, s.dtype)
    return s.normal(s.batch + s.nodes, 37), floats, *packing.pack(weight, torch.int16)


def gelu(backend: str, x: Tensor) -> Any:
    return [layers.gelu(x, approximate=form, backend=backend) for form in ("none", "tanh")]


def add_norm(backend: str, x: Tensor, change: Tensor, weight: Tensor) -> Any:
    return layers.add_norm(x, change, weight, 1e-5, backend=backend)


def _states(s: Sizes) -> tuple[Tensor, ...]:
    width = s.heads * s.head_width + 5
    return *s.normal(2, s.batch, s.nodes, width), s.normal(width)


def swiglu(backend: str, x: Tensor) -> Any:
    return layers.swiglu(x, backend=backend)


def rotate_and_store(backend: str, *inputs: Tensor) -> Any:
    """Layer 0 turns as transformers' models do, after Chameleon's norms, and 1 as LlamaGen does."""
    qkv, cache, root, depth, rates, gain = inputs
    kv_heads = cache.shape[3]
    norms = HeadNorms(gain, -gain, gain[:kv_heads], gain[kv_heads:])
    flat, square = (Rotation(Rotary(rates, grid=n), -root // 2, root, depth) for n in (0, 16))
    queries = flat.rotate_and_store(qkv, cache, 0, norms, backend=backend)
    return queries, square.rotate_and_store(qkv, cache, 1, None, backend=backend), cache


def _projections(s: Sizes) -> tuple[Tensor, ...]:
    return (
        s.normal(s.batch, s.nodes, 2 * s.heads * s.head_width),
        s.normal(2, 2, s.batch, s.heads // 2, s.slots, s.head_width),
        s.lengths(),
        torch.randint(6, (s.batch, s.nodes)),
        torch.rand(s.head_width // 2) / 4,
        torch.rand(s.heads, s.head_width).to(s.dtype),
    )


class _GroupNorm(NamedTuple):
    """What `conv3x3` reads of an `nn.GroupNorm`, which torch 2.4 cannot build while compiling."""

    weight: Tensor
    bias: Tensor
    num_groups: int
    eps: float


def conv3x3(backend: str, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    norm: Any = _GroupNorm(torch.ones_like(bias), torch.zeros_like(bias), 4, 1e-5)
    y = convolution.conv3x3(x, weight, bias, norm=norm, residual=x, backend=backend)
    return y, convolution.conv3x3(x, weight, bias, upsample=True, backend=backend)


def _image(s: Sizes) -> tuple[Tensor, ...]:
    return torch.randn(s.batch, 20, 9, 14), torch.randn(20, 20, 3, 3), torch.randn(20)


CASES = [
    Case("linear", linear, _product),
    Case("linear_float32", linear_float32, _head),
    Case("packed_linear", packed_linear, _packed_product),
    Case("gelu", gelu, lambda s: (s.normal(s.nodes, s.head_width + 5),)),
    Case("add_norm", add_norm, _states),
    Case("swiglu", swiglu, lambda s: (s.normal(s.batch, s.nodes, 6 * s.heads * s.head_width + 6),)),
    Case("rotate_and_store", rotate_and_store, _projections, in_place=True),
    Case("conv3x3", conv3x3, _image, at_start=False),
]
