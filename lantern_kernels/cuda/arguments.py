"""Tensors as the plain tuples that the bindings read into the structs of csrc/common/params.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4}


def view(tensor: Tensor | None, otherwise: float | None = None) -> Any:
    if tensor is None:
        return otherwise
    return tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.stride()


def logits(
    cond: Tensor,
    uncond: Tensor | None,
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    lo: int,
    hi: int,
) -> tuple[Any, ...]:
    filters = map(view, tensors[:4], numbers)
    return view(cond), view(uncond), *filters, *cond.shape[:2], lo, hi - lo


def rule(
    kind: int, neighbors: Tensor | None, budgets: Tensor | None, budget: float, shift: int
) -> tuple[Any, ...]:
    codes, k = (0, 0) if neighbors is None else neighbors.shape
    return view(neighbors), view(budgets, budget), kind, k, codes, shift
