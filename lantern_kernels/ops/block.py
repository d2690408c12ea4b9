"""A whole Llama block in one call, on a CPU. Private: lantern_decode's models use it.

It runs the kernels of the block's nine operations, and so gives the same bits. What it saves is
Python's time between them, which is most of a small model's step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import checks
from ..core.mode import may_read
from ..cpu.block import block
from ..dispatch import backends
from .layers import PLAIN_TYPES, left_to_torch
from .rotation import Rotation
from .tree import Tree


class WholeBlocks:
    """One pass over the last nodes of `tree`, with `tree_attention`'s `start` [R]."""

    def __init__(self, rotation: Rotation, cache: Tensor, tree: Tree, start: Tensor) -> None:
        rows, device = rotation.rows, rotation.device
        checks.tensor("cache", cache, checks.FLOATS, layout="[layers,2,R,Hkv,S,D]")
        layers, _, _, kv_heads, slots, _ = cache.shape
        shape = (layers, 2, rows, max(kv_heads, 1), slots, rotation.width)
        checks.tensor("cache", cache, checks.FLOATS, shape, device)
        checks.tensor("start", start, checks.INDICES, (rows,), device)
        ancestors = tree._serve("tree", rows, device).ancestors.expand(rows, -1, -1)
        if rotation.nodes != ancestors.shape[1]:
            raise ValueError(f"the rotation has {rotation.nodes} nodes, and the tree {tree}")
        self.cache, self.shared = cache, (rotation.positions, ancestors, start)

    @staticmethod
    def serve(x: Tensor) -> bool:
        """Whether the `cpu` back end would run each operation of a pass over `x` [R,M,width]."""
        return (
            x.is_cpu
            and may_read(x)  # a tracer must see the operations
            and not torch.is_grad_enabled()
            and x.dtype in checks.FLOATS
            and not left_to_torch(x)
            and backends.choose("linear", "auto", x.device) == "cpu"
        )

    def __call__(
        self,
        x: Tensor,
        change: Tensor | None,
        weights: Sequence[Tensor | None],
        eps: float,
        layer: int,
    ) -> tuple[Tensor, Tensor] | None:
        """The new x and change, or None if some tensor needs the operations one at a time.

        `weights` are the two RMS norms' gains; a weight and a bias each for the products qkv, out,
        gate_up and down; and the four `HeadNorms`. What the block lacks is None.
        """
        x, dtype = x.contiguous(), self.cache.dtype
        for tensor in (x, change, *weights):
            if tensor is not None and not (
                type(tensor) in PLAIN_TYPES and tensor.dtype == dtype and tensor.is_contiguous()
            ):
                return None
        return block(x, change, weights, eps, self.cache, layer, *self.shared)
