"""What the launchers share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor


@contextmanager
def on_device(tensor: Tensor) -> Iterator[None]:
    """Triton launches on the current device. Its interpreter would warn of every masked -inf."""
    with torch.cuda.device(tensor.device) if tensor.is_cuda else np.errstate(all="ignore"):
        yield


def strided(tensor: Tensor | None, ndim: int) -> tuple[Tensor | None, tuple[int, ...]]:
    """A tensor and its strides, with 0 for leading dimensions that it lacks."""
    strides = () if tensor is None else tensor.stride()
    return tensor, (0,) * (ndim - len(strides)) + strides


def settings(tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> list[Any]:
    """The three arguments of `row.setting`, for each setting."""
    return [
        item
        for tensor, number in zip(tensors, numbers, strict=True)
        for item in (tensor, 0 if tensor is None else tensor.stride(0), float(number))
    ]


def row_shape(width: int) -> dict[str, int]:
    """A row of up to 16,384 columns stays in registers, and a longer one is read in blocks."""
    block = max(triton.next_power_of_2(width), 128) if width <= 16384 else 8192
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}
