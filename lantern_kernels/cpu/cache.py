"""Launches csrc/cpu/cache.cpp."""

from torch import Tensor

from ..core.versions import note_write
from .extension import native


def compact_cache(cache: Tensor, nodes: Tensor, prefix: int | Tensor, pages: Tensor | None) -> None:
    native.compact_cache(cache=cache, nodes=nodes, prefix=prefix, pages=pages)
    note_write(cache)
