"""All of a model's Llama blocks in one call, on a CPU.

It runs the kernels of each block's nine operations, and so gives the same bits. What it saves is
Python's time between them. That is most of a small model's step, and a fifth of a larger one's,
whose weights push the interpreter out of the CPU's caches.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.mode import may_read
from ..cpu import block as cpu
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
        attention_norm, ffn_norm: [width], the RMS norms' gains. The first block may lack the first.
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
    eps: float
    head_norms: HeadNorms | None = None


def _flatten(layer: int, block: BlockWeights) -> cpu.Layer:
    if not isinstance(block, BlockWeights):
        raise TypeError(f"blocks must hold BlockWeights, not {type(block).__name__}")
    if layer and block.attention_norm is None:
        raise ValueError(f"only the first block may lack attention_norm, and block {layer} does")
    check_eps(block.eps)
    fields: list[Any] = [block.attention_norm, block.ffn_norm, *(block.head_norms or NO_NORMS)]
    for weight, bias in block[2:6]:
        panels, scales = weight[:2] if isinstance(weight, PackedWeight) else (weight, None)
        fields += (panels, scales, bias)
    fields += (block.out[0].shape[-1], block.down[0].shape[-1], block.eps, layer)
    return cpu.Layer._make(fields)


def _common_dtype(layers: list[cpu.Layer]) -> torch.dtype | None:
    """Of the weights, or of an int16 weight's scales. None unless all are plain and contiguous."""
    dtypes = set()
    for layer in layers:
        for tensor in layer:
            if tensor is None or isinstance(tensor, (int, float)):
                continue
            if type(tensor) not in PLAIN_TYPES or not tensor.is_contiguous():
                return None
            dtypes.add(tensor.dtype)
    dtypes.discard(torch.int16)
    return dtypes.pop() if len(dtypes) == 1 else None


class FusedBlocks:
    """A model's `blocks`, a list of `BlockWeights`. Checked once, then used by every pass.

    It holds the weights themselves, so it sees what is written to them.
    """

    def __init__(self, blocks: Sequence[BlockWeights]) -> None:
        self._layers = [_flatten(layer, block) for layer, block in enumerate(blocks)]
        self._dtype = _common_dtype(self._layers)

    def run(
        self, x: Tensor, rotation: Rotation, cache: Tensor, tree: Tree, start: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Passes `x` [R,M,width], the last M nodes of `tree`, through them, and writes their cache.

        Args:
            cache: [layers,2,R,Hkv,S,D].
            start: [R], as `tree_attention` takes it.

        Returns two tensors [R,M,width] whose sum is the last block's output, as `add_norm` takes
        them. Returns None, with nothing written, if the pass needs its operations one at a time:
        off the `cpu` back end, with gradients enabled, under a tracer, or if a weight is not a
        plain contiguous tensor of the cache's dtype.
        """
        check_floats("x", x)
        if not (
            x.is_cpu
            and may_read(x)  # a tracer must see the operations
            and not torch.is_grad_enabled()
            and x.dtype in checks.FLOATS
            and backends.choose("linear", "auto", x.device) == "cpu"
        ):
            return None
        for name, value, kind in (("rotation", rotation, Rotation), ("tree", tree, Tree)):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        rows = rotation.rows
        checks.tensor("cache", cache, checks.FLOATS, layout="[layers,2,R,Hkv,S,D]")
        layers, _, _, kv_heads, slots, _ = cache.shape
        shape = (layers, 2, rows, max(kv_heads, 1), slots, rotation.width)
        checks.tensor("cache", cache, checks.FLOATS, shape, x.device)
        checks.tensor("start", start, checks.INDICES, (rows,), x.device)
        checks.size("blocks", "entries for this cache", len(self._layers), layers)
        ancestors = tree._serve("tree", rows, x.device).ancestors.expand(rows, -1, -1)
        if rotation.nodes != ancestors.shape[1]:
            raise ValueError(f"the rotation has {rotation.nodes} nodes, and the tree {tree}")
        if not x.dtype == cache.dtype == self._dtype:
            return None
        positions = rotation.positions
        try:
            return cpu.blocks(x.contiguous(), self._layers, cache, positions, ancestors, start)
        except NotImplementedError:  # a tensor whose memory only PyTorch can read
            return None
        except RuntimeError as error:  # the kernel compares the shapes, far sooner than Python can
            raise ValueError(str(error)) from None
