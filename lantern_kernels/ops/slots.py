"""Positions in a KV cache, given for all requests or for each."""

import torch
from torch import Tensor

from .. import checks


def slot(
    name: str, value: int | Tensor, batch: int, device: torch.device
) -> tuple[Tensor | None, int]:
    if isinstance(value, Tensor):
        checks.tensor(name, value, checks.INDICES, (batch,), device)
        return value, 0
    return None, checks.integer(name, value, 0, 2**30)
