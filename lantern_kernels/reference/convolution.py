"""A pixel decoder's convolution, in PyTorch's own operations."""

import torch.nn.functional as F
from torch import Tensor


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
    """`x`, `residual` and the result are [B,H,W,channels]."""
    x = x.permute(0, 3, 1, 2)
    if gain is not None:
        x = F.silu(F.group_norm(x, groups, gain, offset, eps))
    if upsample:
        x = F.interpolate(x, scale_factor=2.0, mode="nearest")
    out = F.conv2d(x, weight, bias, padding=1).permute(0, 2, 3, 1)
    # As the kernel's is, since a compiler takes the strides of both from this function.
    return (out if residual is None else residual + out).contiguous()
