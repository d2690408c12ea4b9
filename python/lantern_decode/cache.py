"""A static KV cache, as the `attend` functions that models call."""

import torch
from torch import Tensor

import lantern_kernels as lk

from .models.base import Attend, ImageModel, Shape, causal


class Cache:
    def __init__(self, shape: Shape, rows: int, slots: int, like: ImageModel) -> None:
        size = (shape.layers, 2, rows, shape.kv_heads, slots, shape.head_dim)
        self.data = torch.zeros(size, dtype=like.dtype, device=like.device)

    def prefill(self, start: Tensor) -> Attend:
        """For whole left-padded prefixes, from slot 0."""
        inner = causal(start)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.data[layer, :, :, :, : k.shape[2]] = torch.stack([k, v])
            return inner(layer, q, k, v)

        return attend

    def extend(self, tree: lk.Tree, root: Tensor, start: Tensor, queries: int) -> Attend:
        """For the last `queries` nodes of `tree`, whose root is in slot `root` [R]."""
        nodes = tree.parents.shape[-1]
        slots = root[:, None] + torch.arange(nodes - queries, nodes, device=root.device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.data[layer]
            index = slots[:, None, :, None].expand_as(k)
            keys.scatter_(2, index, k)
            values.scatter_(2, index, v)
            return lk.tree_attention(q, keys, values, tree, root, start=start)

        return attend
