"""A whole Llama block in one call, on a CPU.

It runs the kernels of the block's nine operations, and so gives the same bits. What it saves is
Python's time between them, which is most of a small model's step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.mode import may_read
from ..cpu.block import Product, block
from ..dispatch import backends
from ..reference.rotation import HeadNorms
from .layers import PLAIN_TYPES, check_eps, check_floats
from .packing import PackedWeight
from .rotation import NO_NORMS, Rotation
from .tree import Tree


class BlockWeights(NamedTuple):
    """A Llama block of H query heads and Hkv key heads, each of D columns.

    Each product is the weight and the bias that `linear` takes.

    Attributes:
        attention_norm, ffn_norm: [width], the RMS norms' gains. The first may be None.
        qkv: [(H+2*Hkv)*D,width].
        out: [width,H*D].
        gate_up: [2*inner,width].
        down: [width,inner].
    """

    attention_norm: Tensor | None
    ffn_norm: Tensor
    qkv: tuple[Tensor | PackedWeight, Tensor | None]
    out: tuple[Tensor | PackedWeight, Tensor | None]
    gate_up: tuple[Tensor | PackedWeight, Tensor | None]
    down: tuple[Tensor | PackedWeight, Tensor | None]
    head_norms: HeadNorms | None = None


class WholeBlocks:
    """One pass over the last M nodes of `tree`, a call for each block. Only a CPU has it.

    Args:
        cache: [layers,2,R,Hkv,S,D].
        start: [R], as `tree_attention` takes it.
    """

    def __init__(self, rotation: Rotation, cache: Tensor, tree: Tree, start: Tensor) -> None:
        for name, value, kind in (("rotation", rotation, Rotation), ("tree", tree, Tree)):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        rows = rotation.rows
        device = rotation.device
        backends.choose("linear", "cpu", device)
        checks.tensor("cache", cache, checks.FLOATS, layout="[layers,2,R,Hkv,S,D]")
        layers, _, _, kv_heads, slots, _ = cache.shape
        shape = (layers, 2, rows, max(kv_heads, 1), slots, rotation.width)
        checks.tensor("cache", cache, checks.FLOATS, shape, device)
        checks.tensor("start", start, checks.INDICES, (rows,), device)
        self._ancestors = tree._serve("tree", rows, device).ancestors.expand(rows, -1, -1)
        if rotation.nodes != self._ancestors.shape[1]:
            raise ValueError(f"the rotation has {rotation.nodes} nodes, and the tree {tree}")
        self._cache = cache
        self._positions = rotation.positions
        self._start = start

    @staticmethod
    def serve(x: Tensor) -> bool:
        """Whether the `cpu` back end would run each operation of a pass over `x` [R,M,width]."""
        return (
            x.is_cpu
            and may_read(x)  # a tracer must see the operations
            and not torch.is_grad_enabled()
            and x.dtype in checks.FLOATS
            and backends.choose("linear", "auto", x.device) == "cpu"
        )

    def __call__(
        self, x: Tensor, change: Tensor | None, weights: BlockWeights, eps: float, layer: int
    ) -> tuple[Tensor, Tensor] | None:
        """The block's output for the input x + change, again as x and change, each [R,M,width].

        Returns None if a tensor needs the operations one at a time: it is not contiguous, is a
        subclass, or differs from the cache in dtype. Shapes that do not fit raise ValueError.
        """
        check_floats("x", x)
        check_eps(eps)
        if not isinstance(weights, BlockWeights):
            raise TypeError(f"weights must be BlockWeights, not {type(weights).__name__}")
        x = x.contiguous()
        norms = weights.head_norms or NO_NORMS
        floats = [x, change, weights.attention_norm, weights.ffn_norm, *norms]
        products = []
        for weight, bias in weights[2:6]:
            panels, scales = weight[:2] if isinstance(weight, PackedWeight) else (weight, None)
            floats += (panels if scales is None else scales, bias)
            products.append(Product(panels, scales, bias, weight.shape[-1]))
        dtype = self._cache.dtype
        for tensor in floats:
            if tensor is not None and not (
                type(tensor) in PLAIN_TYPES and tensor.dtype == dtype and tensor.is_contiguous()
            ):
                return None
        try:
            return block(
                x,
                change,
                (weights.attention_norm, weights.ffn_norm),
                products,
                norms,
                eps,
                self._cache,
                checks.integer("layer", layer, 0),
                self._positions,
                self._ancestors,
                self._start,
            )
        except RuntimeError as error:  # the kernel compares the shapes, far sooner than Python can
            raise ValueError(str(error)) from None
