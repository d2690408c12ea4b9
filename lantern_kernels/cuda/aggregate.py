"""Launches csrc/cuda/aggregate.cu."""

import torch
from torch import Tensor

from ..core.arguments import Pooling
from . import arguments, extension


def aggregate(probs: Tensor, tokens: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    mass = probs.new_empty(tokens.shape, dtype=torch.float32)
    count = probs.new_empty(tokens.shape, dtype=torch.int64)
    extension.module().aggregate(
        arguments.view(probs),
        arguments.view(tokens),
        arguments.rule(pooling, 0),
        *probs.shape,
        tokens.shape[2],
        mass.data_ptr(),
        count.data_ptr(),
        extension.place(probs),
    )
    return mass, count
