"""Launches csrc/cpu/cache.cpp."""

import torch
from torch import Tensor

from .extension import native


def compact_cache(cache: Tensor, nodes: Tensor, prefix: int | Tensor, pages: Tensor | None) -> None:
    native.compact_cache(cache=cache, nodes=nodes, prefix=prefix, pages=pages)
    torch.autograd.graph.increment_version(cache)  # so that autograd notices the write
