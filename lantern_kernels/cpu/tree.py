"""Launches csrc/cpu/tree.cpp."""

import torch
from torch import Tensor

from .extension import native


def build_tree(parents: Tensor) -> tuple[Tensor, Tensor]:
    batch, nodes = parents.shape
    depth = parents.new_empty((batch, nodes), dtype=torch.int64)
    ancestors = parents.new_empty((batch, nodes, (nodes + 31) // 32), dtype=torch.int32)
    native.build_tree(parents=parents, depth=depth, ancestors=ancestors)
    return depth, ancestors
