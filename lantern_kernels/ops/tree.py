"""Depths and ancestor masks, for `Tree`."""

import torch
from torch import Tensor

from ..reference import tree as reference
from . import library


def _fake(parents: Tensor) -> tuple[Tensor, Tensor]:
    batch, nodes = parents.shape
    words = parents.new_empty((batch, nodes, (nodes + 31) // 32), dtype=torch.int32)
    return parents.new_empty((batch, nodes), dtype=torch.int64), words


build = library.define(reference.build_tree, _fake)
