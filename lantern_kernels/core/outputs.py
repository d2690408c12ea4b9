"""Allocates the results that several back ends fill."""

import torch
from torch import Tensor

from .arguments import Target
from .verdict import packed_size


def empty_top(target: Target, k: int) -> list[Tensor]:
    """Room for each row's k tokens and scores."""
    logits = target.logits
    shape = (logits.shape[0], logits.shape[1], k)
    return [logits.new_empty(shape, dtype=dtype) for dtype in (torch.int64, torch.float32)]


def empty_verdict(target: Target, keep: int) -> list[Tensor]:
    packed = target.logits.new_empty(packed_size(*target.logits.shape[:2]), dtype=torch.int64)
    return [packed, *empty_top(target, keep)] if keep else [packed]
