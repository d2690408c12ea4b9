"""Launches csrc/cpu/pack.cpp and csrc/cpu/packed_linear.cpp."""

import torch
from torch import Tensor

from ..reference.packing import panels_shape
from .extension import native


def pack(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    outputs, inputs = weight.shape
    panels = weight.new_empty(panels_shape(outputs, inputs, dtype), dtype=dtype)
    scales = weight.new_empty(outputs, dtype=torch.float32) if dtype == torch.int16 else None
    native.pack(weight=weight, panels=panels, scales=scales)
    return panels, scales


def packed_linear(
    x: Tensor,
    panels: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    outputs: int,
    in_float32: bool,
) -> Tensor:
    out = x.new_empty(*x.shape[:-1], outputs, dtype=torch.float32 if in_float32 else x.dtype)
    native.packed_linear(x=x.contiguous(), panels=panels, scales=scales, bias=bias, out=out)
    return out
