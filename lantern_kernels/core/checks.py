"""Argument checks that read no tensor's contents. Every error names its argument."""

import numbers

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int64, torch.int32)

MAX_NODES = 256
TOKEN_BITS = 19  # kernels pack a token id beside a sort key
MAX_VOCABULARY = 1 << TOKEN_BITS
MAX_NEIGHBORS = 4096
MAX_FLOAT = torch.finfo(torch.float32).max


def tensor(
    name: str,
    value: object,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
    *,
    layout: str = "",
) -> None:
    """`layout`, such as "[B,N,V]" or "[...,V]", checks only the number of dimensions."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must be {allowed}, not {value.dtype}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(value.shape)}")
    if layout:
        named = layout.count(",") + 1
        if value.ndim < named - 1 if "..." in layout else value.ndim != named:
            raise ValueError(f"{name} must have shape {layout}, not {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other inputs are on {device}")


def integer(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = value if isinstance(value, int) else int(value)
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"between {least} and {most}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number


def number(name: str, value: object, least: float, most: float, bounds: str) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number or a [B] tensor, not {type(value).__name__}")
    result = float(value)
    if not least <= result <= most:  # NaN fails too
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return result


def size(name: str, what: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        raise ValueError(f"{name} must have 1 to {most:,} {what}, not {value:,}")
