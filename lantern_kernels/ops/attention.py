"""Attention from a tree's nodes to a cached prefix and their own ancestors."""

import numbers
from typing import Any

from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import attention as reference
from .slots import count_slots, heads_first, slot
from .tree import Tree


def _fake(q: Tensor, *_: Any) -> Tensor:
    batch, heads, queries, width = q.shape
    return q.new_empty((batch, queries, heads, width))


_call = library.define(reference.tree_attention, _fake)


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    prefix_len: int | Tensor,
    *,
    start: int | Tensor | None = None,
    scale: float | None = None,
    page_table: Tensor | None = None,
    layout: str = "HND",
    backend: str = "auto",
) -> Tensor:
    """Each node attends to slots `start` to `prefix_len` - 1, its ancestors and itself.

    Ancestors count only from slot `start` on, so a left-padded prompt can be passed as a chain.

    Args:
        q: [B,H,M,D], for the last M of the tree's N nodes. D is at most 256.
        k, v: [B,Hkv,S,D], with node n already in slot `prefix_len` + n. H is a multiple of Hkv.
            Slots before `start` or after the tree may hold anything.
        prefix_len, start: ints, or [B] tensors that are read on the device. A tree that does not
            fit in S slots raises for an int, and gives that request NaN for a tensor.
        scale: D ** -0.5 by default.
        page_table: int [B,P], for k and v of shape [pages,Hkv,page size,D]. Slot s of request b is
            entry s % size of page `page_table[b, s // size]`. A page that does not exist gives
            that request NaN, unless it lies before `start` or after the tree.
        layout: "NHD" if k and v have their slots before their heads.

    Returns [B,H,M,D], laid out so that `.transpose(1, 2)` is contiguous.
    """
    checks.tensor("q", q, checks.FLOATS, layout="[B,H,M,D]")
    batch, heads, queries, width = q.shape
    checks.size("q", "columns a head", width, 256)
    checks.tensor("k", k, (q.dtype,), layout="[B,Hkv,S,D]")
    checks.tensor("k", k, (q.dtype,), (*k.shape[:3], width), q.device)
    checks.tensor("v", v, (q.dtype,), k.shape, q.device)
    k = heads_first(k, layout)
    v = heads_first(v, layout)
    kv_heads = k.shape[1]
    slots = count_slots("k", k, page_table, batch)
    if not kv_heads or not heads or heads % kv_heads:
        raise ValueError(f"q's {heads} heads must be a multiple of k's {kv_heads} ({layout=})")
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a Tree, not {type(tree).__name__}")
    tree = tree._serve("tree", batch, q.device)
    nodes = tree.parents.shape[-1]
    checks.size("q", "queries for this tree", queries, nodes)
    prefix = slot("prefix_len", prefix_len, batch, q.device)
    first = slot("start", 0 if start is None else start, batch, q.device)
    if not isinstance(prefix, Tensor) and prefix + nodes > slots:
        raise ValueError(f"prefix_len {prefix} and {nodes} nodes pass the cache's {slots} slots")
    if scale is not None and not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    limit = checks.MAX_FLOAT
    scale = width**-0.5 if scale is None else checks.number("scale", scale, -limit, limit, "finite")
    ancestors = tree.ancestors.expand(batch, -1, -1)
    out = _call(q, k, v, ancestors, prefix, first, scale, page_table, backend)
    return out.transpose(1, 2)
