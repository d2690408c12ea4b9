"""Packed weights, laid out and rounded as csrc/cpu/panels.h describes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import linear, linear_float32

PANEL = 16  # outputs
STREAMS = 4
MAX_INPUTS = 2**24


def panels_shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """[streams, panels, groups, line]."""
    per_word = 1 if dtype == torch.float32 else 2
    panels = 2 * math.ceil(outputs / (2 * PANEL))
    return STREAMS, panels, math.ceil(inputs / (STREAMS * per_word)), PANEL * per_word


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as integers, and what 1 stands for in it."""
    weight = F.pad(weight.float(), (0, 1))  # so that a row with no inputs has a maximum
    norm = weight.double().norm(dim=1)
    by_norm = (65535 - math.sqrt(weight.shape[1] - 1) / 2 - 1) / norm
    factor = (
        torch.minimum(by_norm, 32767 / weight.abs().amax(1).double()).clamp(max=2.0**126).float()
    )
    finite = norm.isfinite()
    integers = torch.where(finite[:, None], weight * factor[:, None], 0).round()
    scales = torch.where(finite, (norm > 0) / factor, torch.nan)
    return integers[:, :-1], scales


def pack(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The panels of `weight` [N,K], and for int16 its scales [N]."""
    outputs, inputs = weight.shape
    scales = None
    if dtype == torch.int16:
        weight, scales = _quantize(weight)
    shape = panels_shape(outputs, inputs, dtype)
    _, panels, groups, line = shape
    per_word = line // PANEL
    padded = weight.new_zeros((panels * PANEL, groups * STREAMS * per_word), dtype=dtype)
    padded[:outputs, :inputs] = weight
    words = padded.view(panels, PANEL, groups, STREAMS, per_word)
    lines = words.permute(3, 0, 2, 1, 4)
    lines = lines.mT if dtype == torch.float16 else lines
    return lines.contiguous().view(shape), scales


def unpack(panels: Tensor, scales: Tensor | None, outputs: int, inputs: int) -> Tensor:
    """[N,K], in fp32 for int16 panels."""
    _, count, groups, line = panels.shape
    per_word = line // PANEL
    values = panels if scales is None else panels.float()
    if panels.dtype == torch.float16:
        lines = values.unflatten(3, (per_word, PANEL)).mT
    else:
        lines = values.unflatten(3, (PANEL, per_word))
    words = lines.permute(1, 3, 2, 0, 4)
    weight = words.reshape(count * PANEL, groups * STREAMS * per_word)[:outputs, :inputs]
    return weight.contiguous() if scales is None else weight * scales[:, None]


def packed_linear(
    x: Tensor,
    panels: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    outputs: int,
    in_float32: bool,
) -> Tensor:
    """Unlike the kernel, this does not round `x` to int16."""
    weight = unpack(panels, scales, outputs, x.shape[-1])
    return (linear_float32 if in_float32 else linear)(x, weight, bias)
