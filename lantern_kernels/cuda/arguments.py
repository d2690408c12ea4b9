"""Tensors as the plain tuples that the bindings read into the structs of csrc/common/params.h."""

from typing import Any

import torch
from torch import Tensor

from ..core.arguments import Pooling, Target

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4}


def view(value: Tensor | float | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.data_ptr(), _DTYPES[value.dtype], value.stride()


def logits(target: Target) -> tuple[Any, ...]:
    rows = view(target.logits), view(target.uncond)
    filters = map(view, (target.cfg_scale, target.temperature, target.top_k, target.top_p))
    return *rows, *filters, *target.logits.shape[:2], target.lo, target.hi - target.lo


def rule(pooling: Pooling, lo: int) -> tuple[Any, ...]:
    """For rows that start at token `lo`."""
    codes, k = (0, 0) if pooling.neighbors is None else pooling.neighbors.shape
    return (
        view(pooling.neighbors),
        view(pooling.budget),
        pooling.kind,
        k,
        codes,
        pooling.offset - lo,
    )
