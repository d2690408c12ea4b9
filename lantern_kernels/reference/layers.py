"""The pieces of a Llama block. Unlike the kernels, these have gradients and follow autocast."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.versions import is_autocast_enabled, rms_norm


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def _linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.linear(x.to(wide), weight.to(wide), None if bias is None else bias.to(wide))


def linear_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Under autocast too."""
    if x.device.type in ("cpu", "cuda") and is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _linear_in_float32(x, weight, bias)
    return _linear_in_float32(x, weight, bias)


def add_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> list[Tensor]:
    """[normed], or [normed, x + change]: a registered operation may not return its input."""
    total = x if change is None else (x + change).contiguous()
    normed = rms_norm(total, weight.to(total.dtype), eps).contiguous()
    return [normed] if change is None else [normed, total]


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return (F.silu(gate) * up).contiguous()


def gelu(x: Tensor, tanh: bool) -> Tensor:
    return F.gelu(x, approximate="tanh" if tanh else "none").contiguous()
