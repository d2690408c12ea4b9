"""Launches csrc/cuda/aggregate.cu."""

import torch
from torch import Tensor

from . import arguments, extension


def aggregate(
    probs: Tensor,
    tokens: Tensor,
    neighbors: Tensor | None,
    budgets: Tensor | None,
    budget: float,
    kind: int,
    offset: int,
) -> tuple[Tensor, Tensor]:
    mass = probs.new_empty(tokens.shape, dtype=torch.float32)
    count = probs.new_empty(tokens.shape, dtype=torch.int64)
    extension.module().aggregate(
        arguments.view(probs),
        arguments.view(tokens),
        arguments.rule(kind, neighbors, budgets, budget, offset),
        *probs.shape,
        tokens.shape[2],
        mass.data_ptr(),
        count.data_ptr(),
        extension.place(probs),
    )
    return mass, count
