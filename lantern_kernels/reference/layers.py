"""The pieces of a Llama block. Unlike the kernels, these have gradients and follow autocast."""

import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def add_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> list[Tensor]:
    """[normed], or [normed, x + change]: a registered operation may not return its input."""
    total = x if change is None else (x + change).contiguous()
    normed = F.rms_norm(total, weight.shape, weight.to(total.dtype), eps).contiguous()
    return [normed] if change is None else [normed, total]


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return (F.silu(gate) * up).contiguous()
