"""Launches csrc/cpu/distribution.cpp."""

import torch
from torch import Tensor

from ..core.arguments import Target
from .extension import native


def distribution(target: Target) -> Tensor:
    out = target.logits.new_empty(target.logits.shape, dtype=torch.float32)
    native.distribution(target, out=out)
    return out
