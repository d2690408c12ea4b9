"""Rotary embedding with both cache writes. Private: lantern_decode's models use it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import rotation as reference
from ..reference.rotation import HeadNorms, Positions
from .layers import needs_torch

__all__ = ["HeadNorms", "Rotary", "Rotation"]

_NO_NORMS = HeadNorms()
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
        rates, scale, grid = rotary
        checks.tensor("rates", rates, (torch.float32,), layout="[D/2]")
        device, index = rates.device, (torch.int64,)
        checks.tensor("shift", shift, index, None, device, layout="[R]")
        self.rows, self.width, self.device = shift.shape[0], 2 * rates.shape[0], device
        checks.size("rates", "pairs", rates.shape[0], 128)
        if root is not None:
            checks.tensor("root", root, index, (self.rows,), device)
        if depth is not None:
            shape = (self.rows, depth.shape[-1])
            checks.tensor("depth", depth, index, shape if depth.ndim > 1 else shape[1:], device)
        self.nodes = None if depth is None else depth.shape[-1]
        grid = checks.integer("grid", grid, 0, 2**30)
        self.positions = Positions(root, depth, shift, rates, float(scale), grid)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        layer: int,
        norms: HeadNorms | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values, and returns the queries [R,H,M,D].

        Args:
            qkv: [R,M,(H+2*Hkv)*D], a token's queries, keys and values.
            cache: [layers,2,R,Hkv,S,D], of which `layer` is written.
            norms: applied before the rotation.
        """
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
            norms, plain = _NO_NORMS, needs_torch(backend, qkv, cache)
        else:
            shapes = [(heads, width)] * 2 + [(kv_heads, width)] * 2
            if [getattr(x, "shape", None) for x in norms] != shapes:
                raise ValueError(f"norms must have the shapes {shapes}")
            plain = needs_torch(backend, qkv, cache, *norms)
        if plain:
            return reference.rotate_and_store(qkv, cache, layer, self.positions, norms)
        return _call(qkv, cache, layer, self.positions, norms, backend)
