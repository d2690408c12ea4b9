"""Launches csrc/cuda/distribution.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import arguments, extension


def distribution(
    logits: Tensor,
    uncond: Tensor | None,
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    lo: int,
    hi: int,
) -> Tensor:
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    rows = arguments.logits(logits, uncond, tensors, numbers, lo, hi)
    extension.module().distribution(rows, logits.shape[2], out.data_ptr(), extension.place(logits))
    return out
