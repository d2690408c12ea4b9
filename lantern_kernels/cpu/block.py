"""Launches csrc/cpu/block.cpp."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..reference.rotation import Positions
from .extension import native


class Layer(NamedTuple):
    """One block's arguments. Every tensor is contiguous, and a product's may be packed panels."""

    attention_norm: Tensor | None
    ffn_norm: Tensor
    q_weight: Tensor | None
    q_bias: Tensor | None
    k_weight: Tensor | None
    k_bias: Tensor | None
    qkv: Tensor
    qkv_scales: Tensor | None
    qkv_bias: Tensor | None
    out: Tensor
    out_scales: Tensor | None
    out_bias: Tensor | None
    gate_up: Tensor
    gate_up_scales: Tensor | None
    gate_up_bias: Tensor | None
    down: Tensor
    down_scales: Tensor | None
    down_bias: Tensor | None
    mixed_width: int  # of attention's output
    inner: int
    eps: float
    layer: int


def blocks(
    x: Tensor,
    layers: list[Layer],
    cache: Tensor,
    positions: Positions,
    ancestors: Tensor,
    start: Tensor,
) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(x)
    change = torch.empty_like(x)
    native.block(
        layers,
        positions,
        x=x,
        total=total,
        change=change,
        cache=cache,
        ancestors=ancestors,
        start=start,
        attention_scale=cache.shape[5] ** -0.5,
    )
    return total, change
