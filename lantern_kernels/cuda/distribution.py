"""Launches csrc/cuda/distribution.cu."""

import torch
from torch import Tensor

from ..core.arguments import Target
from . import arguments, extension


def distribution(target: Target) -> Tensor:
    logits = target.logits
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    rows = arguments.logits(target)
    extension.module().distribution(rows, logits.shape[2], out.data_ptr(), extension.place(logits))
    return out
