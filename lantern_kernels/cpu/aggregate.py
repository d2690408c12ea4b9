"""Launches csrc/cpu/aggregate.cpp."""

import torch
from torch import Tensor

from ..core.arguments import Pooling
from .extension import native


def aggregate(probs: Tensor, tokens: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    mass = probs.new_empty(tokens.shape, dtype=torch.float32)
    count = probs.new_empty(tokens.shape, dtype=torch.int64)
    native.aggregate(pooling, probs=probs, tokens=tokens, mass=mass, count=count)
    return mass, count
