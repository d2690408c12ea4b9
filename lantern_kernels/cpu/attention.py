"""Launches csrc/cpu/attention.cpp."""

from typing import Any

from torch import Tensor

from .extension import native


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ancestors: Tensor,
    prefix: int | Tensor,
    start: int | Tensor,
    scale: float,
    pages: Tensor | None = None,
) -> Tensor:
    batch, heads, queries, width = q.shape
    out = q.new_empty((batch, queries, heads, width))
    native.tree_attention(
        q=q, k=k, v=v, ancestors=ancestors, prefix=prefix, start=start, scale=scale, pages=pages,
        out=out,
    )  # fmt: skip
    return out


def tree_attention(*args: Any) -> Tensor:
    if len(args) == 9:  # each of prefix and start as a tensor and a number
        prefix, start = (args[i + 1] if args[i] is None else args[i] for i in (4, 6))
        args = (*args[:4], prefix, start, args[8])
    return _run(*args)
