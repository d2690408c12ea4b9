"""Launches csrc/cpu/cache.cpp."""

from typing import Any

from torch import Tensor

from .extension import native


def _run(cache: Tensor, nodes: Tensor, prefix: int | Tensor, pages: Tensor | None = None) -> None:
    native.compact_cache(cache=cache, nodes=nodes, prefix=prefix, pages=pages)


def compact_cache(cache: Tensor, nodes: Tensor, prefix: Any, last: Any) -> None:
    if isinstance(last, int):  # prefix as a tensor and a number
        prefix, last = last if prefix is None else prefix, None
    _run(cache, nodes, prefix, last)
