"""Launches csrc/cpu/convolution.cpp."""

import torch
from torch import Tensor

from .extension import native


def conv3x3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    offset: Tensor | None,
    groups: int,
    eps: float,
    upsample: bool,
    residual: Tensor | None,
) -> Tensor:
    if x.dtype != torch.float32:
        raise NotImplementedError("its convolutions are in fp32")
    batch, height, width, _ = x.shape
    scale = 2 if upsample else 1
    out = x.new_empty(batch, scale * height, scale * width, len(weight))
    native.conv3x3(
        x=x.contiguous(),
        weight=weight.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        gain=gain,
        offset=offset,
        groups=groups,
        eps=eps,
        upsample=upsample,
        residual=None if residual is None else residual.contiguous(),
        out=out,
    )
    return out
