"""Launches csrc/cpu/attention.cpp."""

from torch import Tensor

from .extension import native


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ancestors: Tensor,
    prefix: int | Tensor,
    start: int | Tensor,
    scale: float,
    pages: Tensor | None,
) -> Tensor:
    batch, heads, queries, width = q.shape
    out = q.new_empty((batch, queries, heads, width))
    native.tree_attention(
        q=q,
        k=k,
        v=v,
        ancestors=ancestors,
        prefix=prefix,
        start=start,
        scale=scale,
        pages=pages,
        out=out,
    )
    return out
