"""Launches csrc/cpu/rotation.cpp."""

from torch import Tensor

from ..reference.rotation import HeadNorms, Positions, empty_queries
from .extension import native


def rotate_and_store(
    qkv: Tensor, cache: Tensor, layer: int, positions: Positions, norms: HeadNorms
) -> Tensor:
    q = empty_queries(qkv, cache)
    native.rotate_and_store(positions, norms, qkv=qkv, q=q, cache=cache, layer=layer)
    return q
