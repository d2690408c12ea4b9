"""Launches csrc/cpu/proximity.cpp."""

import torch
from torch import Tensor

from ..reference.proximity import as_points
from .extension import native


def proximity_table(codes: Tensor, k: int, norms: Tensor | None) -> Tensor:
    codes = as_points(codes, norms)
    table = codes.new_empty((len(codes), k), dtype=torch.int32)
    step = 2048 * torch.get_num_threads()  # a large table takes minutes, and Ctrl-C must work
    for first in range(0, len(codes), step):
        native.proximity_table(codes=codes, first=first, out=table[first : first + step])
    return table
