"""Rotary embedding with both cache writes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import rotation as reference
from ..reference.rotation import HeadNorms, Positions
from .layers import check_floats, check_shape, needs_torch

__all__ = ["HeadNorms", "Rotary", "Rotation"]

NO_NORMS = HeadNorms()
_call = library.define(reference.rotate_and_store, reference.empty_queries, mutates=("cache",))


class Rotary(NamedTuple):
    """At position p, a head's pair of columns j turns by p * rates[j], and grows by `scale`.

    With no `grid`, pair j is columns j and j + D/2, as in transformers. With one it is LlamaGen's:
    columns 2j and 2j + 1; the first half of the pairs take p // grid for p and the rest p % grid;
    and a negative position gives zeros.
    """

    rates: Tensor  # fp32 [D/2]
    scale: float = 1.0
    grid: int = 0


class Rotation:
    """Where a pass's M new tokens stand in each of R rows. Checked once, then used by every layer.

    The tokens are the last M of a tree's N nodes. Node n goes in slot root + n, and has position
    root + depth[n] + shift. A slot outside the cache is not written.

    Args:
        shift, root: int64 [R]. No `root` is slot 0.
        depth: int64 [N] or [R,N]. None is a chain of M nodes.
    """

    def __init__(
        self, rotary: Rotary, shift: Tensor, root: Tensor | None = None, depth: Tensor | None = None
    ) -> None:
        if not isinstance(rotary, Rotary):
            raise TypeError(f"rotary must be a Rotary, not {type(rotary).__name__}")
        rates, scale, grid = rotary
        index = (torch.int64,)
        checks.tensor("rates", rates, (torch.float32,), layout="[D/2]")
        checks.size("rates", "pairs", rates.shape[0], 128)
        self.device = rates.device
        checks.tensor("shift", shift, index, None, self.device, layout="[R]")
        self.rows = shift.shape[0]
        self.width = 2 * rates.shape[0]
        self.nodes = None
        if root is not None:
            checks.tensor("root", root, index, (self.rows,), self.device)
        if depth is not None:
            checks.tensor("depth", depth, index, layout="[...,N]")
            self.nodes = depth.shape[-1]
            shape = (self.rows, self.nodes) if depth.ndim > 1 else (self.nodes,)
            checks.tensor("depth", depth, index, shape, self.device)
        scale = checks.number("scale", scale, -checks.MAX_FLOAT, checks.MAX_FLOAT, "finite")
        grid = checks.integer("grid", grid, 0, 2**30)
        self.positions = Positions(root, depth, shift, rates, scale, grid)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        layer: int,
        norms: HeadNorms | None = None,
        *,
        backend: str = "auto",
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values, and returns the queries [R,H,M,D].

        Args:
            qkv: [R,M,(H+2*Hkv)*D], a token's queries, keys and values.
            cache: [layers,2,R,Hkv,S,D], of which `layer` is written.
            norms: applied before the rotation.
        """
        check_floats("qkv", qkv)
        check_floats("cache", cache)
        if qkv.ndim != 3 or cache.ndim != 6:
            raise ValueError(
                "qkv must have shape [R,M,columns] and cache [layers,2,R,Hkv,S,D], "
                f"not {list(qkv.shape)} and {list(cache.shape)}"
            )
        if not isinstance(layer, int):
            raise TypeError(f"layer must be an integer, not {type(layer).__name__}")
        rows, count, columns = qkv.shape
        layers, two, cache_rows, kv_heads, _, width = cache.shape
        heads = columns // self.width - 2 * kv_heads
        if (
            (rows, cache_rows, two, width) != (self.rows, self.rows, 2, self.width)
            or columns % width
            or heads < 1
            or not 0 <= layer < layers
            or (self.nodes is not None and count > self.nodes)
            or qkv.device != self.device
        ):
            raise ValueError(
                f"qkv {list(qkv.shape)} on {qkv.device} and layer {layer} of cache "
                f"{list(cache.shape)} do not fit {self.rows} rows of {self.nodes or count} nodes "
                f"with heads of {self.width} on {self.device}"
            )
        if norms is None:
            norms = NO_NORMS
        elif not isinstance(norms, HeadNorms):
            raise TypeError(f"norms must be HeadNorms, not {type(norms).__name__}")
        else:
            for name, norm in zip(HeadNorms._fields, norms, strict=True):
                check_shape(name, norm, (heads if name.startswith("q") else kv_heads, width))
        if needs_torch(backend, qkv, cache, *norms):
            return reference.rotate_and_store(qkv, cache, layer, self.positions, norms)
        return _call(qkv, cache, layer, self.positions, norms, backend)
