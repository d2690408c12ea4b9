"""Launches csrc/cuda/proximity.cu."""

import math

import torch
from torch import Tensor

from . import extension
from .arguments import view

SCRATCH_BYTES = 240 * 10**6  # for a slab of distances; the codes are read where they lie
_BLOCK_ROWS = 64
_BLOCK_COLUMNS = 128


def proximity_table(codes: Tensor, k: int, norms: Tensor | None) -> Tensor:
    count, dims = codes.shape
    pitch = math.ceil(count / _BLOCK_COLUMNS) * _BLOCK_COLUMNS
    slab = min(pitch, max(1, SCRATCH_BYTES // (4 * pitch * _BLOCK_ROWS)) * _BLOCK_ROWS)
    table = codes.new_empty((count, k), dtype=torch.int32)
    distances = codes.new_empty((slab, pitch), dtype=torch.float32)
    for first in range(0, count, slab):
        extension.module().proximity_table(
            first,
            min(slab, count - first),
            view(codes[None]),
            0 if norms is None else norms.data_ptr(),
            count,
            dims,
            k,
            pitch,
            distances.data_ptr(),
            table.data_ptr(),
            extension.place(codes),
        )
    return table
