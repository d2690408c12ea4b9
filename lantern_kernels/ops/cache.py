"""Keeping only the accepted path in a KV cache."""

from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import cache as reference
from .slots import count_slots, heads_first, slot

_call = library.define(reference.compact_cache, lambda *_: None, mutates=["cache"])


def compact_cache(
    cache: Tensor,
    nodes: Tensor,
    prefix_len: int | Tensor,
    *,
    page_table: Tensor | None = None,
    layout: str = "HND",
    backend: str = "auto",
) -> None:
    """Moves slot `prefix_len + nodes[b,i]` to `prefix_len + i`, in place and all at once.

    `cache` is [...,B,H,S,D], so one call serves every layer's keys and values. `nodes` is [B,N],
    as in `Verdict.nodes`. Entries of -1 and slots past the end are skipped.

    `page_table` and `layout` are as in `tree_attention`; a cache of pages is
    [...,pages,H,page size,D]. A move from or to a page that does not exist is skipped.
    """
    checks.tensor("cache", cache, checks.FLOATS, layout="[...,B,H,S,D]")
    checks.tensor("nodes", nodes, checks.INDICES, layout="[B,N]")
    checks.tensor("nodes", nodes, checks.INDICES, device=cache.device)
    checks.size("nodes", "columns", nodes.shape[1], checks.MAX_NODES)
    cache, batch = heads_first(cache, layout), nodes.shape[0]
    if page_table is None:
        checks.tensor("nodes", nodes, checks.INDICES, (cache.shape[-4], nodes.shape[1]))
    count_slots("cache", cache, page_table, batch)
    _call(cache, nodes, slot("prefix_len", prefix_len, batch, cache.device), page_table, backend)
