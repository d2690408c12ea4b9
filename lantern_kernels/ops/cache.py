"""Keeping only the accepted path in a KV cache."""

from torch import Tensor

from .. import checks
from ..reference import cache as reference
from . import library
from .slots import slot

_call = library.define(reference.compact_cache, lambda *_: None, mutates=["cache"])


def compact_cache(
    cache: Tensor, nodes: Tensor, prefix_len: int | Tensor, *, backend: str = "auto"
) -> None:
    """Moves slot `prefix_len + nodes[b,i]` to `prefix_len + i`, in place and all at once.

    `cache` is [...,B,H,S,D], so one call serves every layer's keys and values. `nodes` is [B,N],
    as in `Verdict.nodes`. Entries of -1 and slots past the end are skipped.
    """
    checks.tensor("cache", cache, checks.FLOATS, layout="[...,B,H,S,D]")
    checks.tensor("nodes", nodes, checks.INDICES, layout="[B,N]")
    batch = cache.shape[-4]
    checks.tensor("nodes", nodes, checks.INDICES, (batch, nodes.shape[1]), cache.device)
    checks.size("nodes", "columns", nodes.shape[1], checks.MAX_NODES)
    _call(cache, nodes, *slot("prefix_len", prefix_len, batch, cache.device), backend)
