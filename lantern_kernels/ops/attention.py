"""Attention from a tree's nodes to a cached prefix and their own ancestors."""

from typing import Any

from torch import Tensor

from .. import checks
from ..reference import attention as reference
from ..tree import Tree
from . import library
from .slots import slot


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
    backend: str = "auto",
) -> Tensor:
    """Each node attends to slots `start` to `prefix_len` - 1, its ancestors and itself.

    Args:
        q: [B,H,M,D], for the last M of the tree's N nodes. D is at most 256.
        k, v: [B,Hkv,S,D], with node n already in slot `prefix_len` + n. H is a multiple of Hkv.
            Slots before `start` or after the tree may hold anything.
        prefix_len, start: ints, or [B] tensors that are read on the device. A tree that does not
            fit in S slots raises for an int, and gives that request NaN for a tensor.
        scale: D ** -0.5 by default.

    Returns [B,H,M,D], laid out so that `.transpose(1, 2)` is contiguous.
    """
    checks.tensor("q", q, checks.FLOATS, layout="[B,H,M,D]")
    batch, heads, queries, width = q.shape
    checks.size("q", "columns a head", width, 256)
    checks.tensor("k", k, (q.dtype,), layout="[B,Hkv,S,D]")
    _, kv_heads, slots, _ = k.shape
    checks.tensor("k", k, (q.dtype,), (batch, kv_heads, slots, width), q.device)
    checks.tensor("v", v, (q.dtype,), k.shape, q.device)
    if not kv_heads or not heads or heads % kv_heads:
        raise ValueError(f"q's {heads} heads must be a multiple of k's {kv_heads}")
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a Tree, not {type(tree).__name__}")
    tree = tree._serve("tree", batch, q.device)
    nodes = tree.parents.shape[-1]
    checks.size("q", "queries for this tree", queries, nodes)
    prefixes, prefix = slot("prefix_len", prefix_len, batch, q.device)
    starts, first = slot("start", 0 if start is None else start, batch, q.device)
    if prefixes is None and prefix + nodes > slots:
        raise ValueError(f"prefix_len {prefix} and {nodes} nodes pass the cache's {slots} slots")
    limit = checks.MAX_FLOAT
    scale = width**-0.5 if scale is None else checks.number("scale", scale, -limit, limit, "finite")
    ancestors = tree.ancestors.expand(batch, -1, -1)
    out = _call(q, k, v, ancestors, prefixes, prefix, starts, first, scale, backend)
    return out.transpose(1, 2)
