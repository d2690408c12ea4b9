"""Launches csrc/cpu/block.cpp."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..reference.rotation import HeadNorms, Positions
from .extension import native


class Product(NamedTuple):
    weight: Tensor  # [N,K], or a packed weight's panels
    scales: Tensor | None
    bias: Tensor | None
    inputs: int  # K


def block(
    x: Tensor,
    change: Tensor | None,
    gains: tuple[Tensor | None, Tensor],
    products: Sequence[Product],
    head_norms: HeadNorms,
    eps: float,
    cache: Tensor,
    layer: int,
    positions: Positions,
    ancestors: Tensor,
    start: Tensor,
) -> tuple[Tensor, Tensor]:
    """`x`, `change` and every weight are contiguous."""
    qkv, out, gate_up, down = products
    new_x = torch.empty_like(x)
    new_change = torch.empty_like(x)
    native.block(
        positions,
        head_norms,
        x=x,
        change=change,
        new_x=new_x,
        new_change=new_change,
        attention_norm=gains[0],
        ffn_norm=gains[1],
        eps=eps,
        qkv=qkv.weight,
        qkv_scales=qkv.scales,
        qkv_bias=qkv.bias,
        out=out.weight,
        out_scales=out.scales,
        out_bias=out.bias,
        gate_up=gate_up.weight,
        gate_up_scales=gate_up.scales,
        gate_up_bias=gate_up.bias,
        down=down.weight,
        down_scales=down.scales,
        down_bias=down.bias,
        mixed_width=out.inputs,
        inner=down.inputs,
        cache=cache,
        layer=layer,
        ancestors=ancestors,
        start=start,
        pages=None,
        attention_scale=cache.shape[5] ** -0.5,
    )
    return new_x, new_change
