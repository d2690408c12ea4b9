"""Keeping only the accepted path in a KV cache."""

from collections.abc import Sequence

from torch import Tensor

from ..core import checks
from ..core.versions import is_compiling
from ..dispatch import library
from ..reference import cache as reference
from .slots import count_slots, heads_first, slot

_call = library.define(reference.compact_cache, lambda *_: None, mutates=["cache"])


def _tensors(cache: Tensor | Sequence) -> list[Tensor]:
    """Each of them once: layers that share a tensor must not move its slots twice."""
    if not isinstance(cache, (list, tuple)):
        checks.tensor("cache", cache, checks.FLOATS, layout="[...,B,H,S,D]")
        assert isinstance(cache, Tensor)
        return [cache]
    tensors = [tensor for part in cache for tensor in _tensors(part)]
    if is_compiling():
        return [x for i, x in enumerate(tensors) if not any(x is y for y in tensors[:i])]
    return list({(x.data_ptr(), x.shape, x.stride()): x for x in tensors}.values())


def _refuse_overlap(cache: Tensor) -> None:
    """Entries that share memory would each be moved, and so one would be moved twice."""
    if cache.is_contiguous():
        return
    axes = [
        (step, size) for step, size in zip(cache.stride(), cache.shape, strict=True) if size > 1
    ]
    for axis, (stride, _) in enumerate(axes):
        inner = [x for other, x in enumerate(axes) if other != axis and x[0] <= stride]
        if stride <= sum(step * (size - 1) for step, size in inner):
            raise ValueError("cache has entries that share memory, as after `expand`; clone it")


def compact_cache(
    cache: Tensor | Sequence[Tensor] | Sequence[Sequence[Tensor]],
    nodes: Tensor,
    prefix_len: int | Tensor,
    *,
    page_table: Tensor | None = None,
    layout: str = "HND",
    backend: str = "auto",
) -> None:
    """Moves slot `prefix_len + nodes[b,i]` to `prefix_len + i`, in place and all at once.

    `cache` is [...,B,H,S,D], so one launch serves every layer's keys and values. A list of such
    tensors, or of (keys, values) pairs, takes a launch for each. `nodes` is [B,N], as in
    `Verdict.nodes`. Entries of -1 and slots past the end are skipped.

    Under guidance a cache may hold 2B sequences: the B conditional ones, then the unconditional
    ones. Both follow `nodes`, and a tensor `prefix_len` is [B] or [2B].

    `page_table` and `layout` are as in `tree_attention`; a cache of pages is
    [...,pages,H,page size,D]. A move from or to a page that does not exist is skipped.
    """
    caches = [heads_first(tensor, layout) for tensor in _tensors(cache)]
    checks.tensor("nodes", nodes, checks.INDICES, layout="[B,N]")
    checks.size("nodes", "columns", nodes.shape[1], checks.MAX_NODES)
    if not caches:
        raise ValueError("cache must hold at least one tensor")
    if page_table is not None:
        checks.tensor("page_table", page_table, checks.INDICES, layout="[B,pages]")
    batch = caches[0].shape[-4] if page_table is None else len(page_table)
    if batch == 2 * len(nodes):
        if isinstance(prefix_len, Tensor) and prefix_len.shape == nodes.shape[:1]:
            prefix_len = prefix_len.repeat(2)
        nodes = nodes.repeat(2, 1)
    elif page_table is None:
        checks.tensor("nodes", nodes, checks.INDICES, (batch, nodes.shape[1]))
    for tensor in caches:
        checks.tensor("nodes", nodes, checks.INDICES, device=tensor.device)
        count_slots("cache", tensor, page_table, len(nodes))
        _refuse_overlap(tensor)
    prefix_len = slot("prefix_len", prefix_len, len(nodes), nodes.device)
    for tensor in caches:
        _call(tensor, nodes, prefix_len, page_table, backend)
