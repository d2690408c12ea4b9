"""The pieces of a Llama block. Unlike the kernels, these have gradients and follow autocast."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.versions import is_autocast_enabled, rms_norm

_MM_TAKES_A_DTYPE = "dtype" in torch.ops.aten.mm.overloads() and torch.version.hip is None


def _cublas_gives_float32(x: Tensor, weight: Tensor) -> bool:
    """From torch 2.8 and sm_80 on, it writes a 16-bit product's fp32 sums. That has no gradient."""
    return (
        _MM_TAKES_A_DTYPE
        and x.dtype == weight.dtype
        and x.dtype in (torch.bfloat16, torch.float16)
        and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        and x.is_cuda
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )


def _linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _cublas_gives_float32(x, weight):
        out = torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=torch.float32)
        out = out.view(*x.shape[:-1], len(weight))
        return out if bias is None else out + bias
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.linear(x.to(wide), weight.to(wide), None if bias is None else bias.to(wide))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, in_float32: bool) -> Tensor:
    if not in_float32:
        return F.linear(x, weight, bias)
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
