"""Launches csrc/cpu/block.cpp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference.rotation import Positions
from .extension import native


def block(
    x: Tensor,
    change: Tensor | None,
    weights: Sequence[Tensor | None],
    eps: float,
    cache: Tensor,
    layer: int,
    positions: Positions,
    ancestors: Tensor,
    start: Tensor,
) -> tuple[Tensor, Tensor]:
    """ops/block.py gives the order of `weights`. They, `x` and `change` are contiguous."""
    w, (root, depth, shift, rates, scale, grid) = weights, positions
    new_x, new_change = torch.empty_like(x), torch.empty_like(x)
    native.block(
        x=x, change=change, new_x=new_x, new_change=new_change, eps=eps,
        attention_norm=w[0], ffn_norm=w[1], qkv=w[2], qkv_bias=w[3], out=w[4], out_bias=w[5],
        gate_up=w[6], gate_up_bias=w[7], down=w[8], down_bias=w[9],
        q_weight=w[10], q_bias=w[11], k_weight=w[12], k_bias=w[13],
        cache=cache, layer=layer, root=root, depth=depth, shift=shift, rates=rates, scale=scale,
        grid=grid, ancestors=ancestors, start=start, pages=None,
        attention_scale=cache.shape[5] ** -0.5,
    )  # fmt: skip
    return new_x, new_change
