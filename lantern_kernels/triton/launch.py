"""What the launchers share."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ..core.arguments import Setting, Target

# A kernel's arguments for per-request filters, none of which is worth specialising on.
SETTINGS = [
    name + end for name in ("scale", "temperature", "top_k", "top_p") for end in ("s", "_stride")
]


@contextmanager
def on_device(tensor: Tensor) -> Iterator[None]:
    """Triton launches on the current device. Its interpreter would warn of every masked -inf."""
    with torch.cuda.device(tensor.device) if tensor.is_cuda else np.errstate(all="ignore"):
        yield


@functools.cache
def capability(device: torch.device) -> int:
    """Such as 80 for an A100. Interpreted on a CPU, kernels take an H100's tiles."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def strided(tensor: Tensor | None, ndim: int) -> tuple[Tensor | None, tuple[int, ...]]:
    """A tensor and its strides, with 0 for leading dimensions that it lacks."""
    strides = () if tensor is None else tensor.stride()
    return tensor, (0,) * (ndim - len(strides)) + strides


def setting(value: Setting) -> tuple[Tensor | None, int, float]:
    """The three arguments of `row.setting`."""
    return (value, value.stride(0), 0.0) if isinstance(value, Tensor) else (None, 0, float(value))


def target(target: Target) -> list[Any]:
    """A kernel's arguments from `cond` to `top_p`. Without guidance, `uncond` repeats `cond`."""
    uncond = target.logits if target.uncond is None else target.uncond
    filters = target.cfg_scale, target.temperature, target.top_k, target.top_p
    settings = [item for value in filters for item in setting(value)]
    return [*strided(target.logits, 3), *strided(uncond, 3), *settings]


def row_shape(width: int) -> dict[str, int]:
    """A row of up to 16,384 columns stays in registers, and a longer one is read in blocks."""
    if width > 16384:
        return {"WIDTH": width, "BLOCK": 8192, "num_warps": 16}
    # With 8 warps a thread may have 255 registers, and a reduction costs half of what 16 would.
    block = max(triton.next_power_of_2(width), 128)
    return {"WIDTH": width, "BLOCK": block, "num_warps": 4 if block <= 2048 else 8}
