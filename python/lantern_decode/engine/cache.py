"""KV caches, [B,rows,layers,2,Hkv,S,D]. Requests come first, so a smaller batch is a slice."""

import torch
from torch import Tensor

import lantern_kernels as lk

from ..models.base import ImageModel, Shape


def allocate(shape: Shape, images: int, rows: int, slots: int, like: ImageModel) -> Tensor:
    """Uninitialised, since attention reads only the slots that a pass has written."""
    size = (images, rows, shape.layers, 2, shape.kv_heads, slots, shape.head_dim)
    return torch.empty(size, dtype=like.dtype, device=like.device)


def by_layer(cache: Tensor) -> Tensor:
    """The view that a model's `Context` takes: [layers,2,R,Hkv,S,D]."""
    return cache.flatten(0, 1).movedim(0, 2)


def keep_path(cache: Tensor, nodes: Tensor, root: Tensor) -> None:
    """Closes the gaps between the accepted `nodes` [B,N] of trees rooted at slots `root` [B]."""
    lk.compact_cache(cache.movedim(0, 3), nodes, root)
