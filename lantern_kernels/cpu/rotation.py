"""Launches csrc/cpu/rotation.cpp."""

from torch import Tensor

from ..reference.rotation import HeadNorms, Positions, empty_queries
from .extension import native


def rotate_and_store(
    qkv: Tensor, cache: Tensor, layer: int, positions: Positions, norms: HeadNorms
) -> Tensor:
    q, (root, depth, shift, rates, scale, grid) = empty_queries(qkv, cache), positions
    native.rotate_and_store(
        qkv=qkv, q=q, cache=cache, layer=layer,
        root=root, depth=depth, shift=shift, rates=rates, scale=scale, grid=grid,
        q_weight=norms.q_weight, q_bias=norms.q_bias, k_weight=norms.k_weight, k_bias=norms.k_bias,
    )  # fmt: skip
    return q
