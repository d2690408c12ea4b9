"""What torch has added or renamed since 2.0."""

import torch
from torch import Tensor
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])

if TORCH >= (2, 5):
    get_proxy_mode = proxy_tensor.get_proxy_mode
else:
    get_proxy_mode = proxy_tensor.get_innermost_proxy_mode

is_compiling = torch.compiler.is_compiling if TORCH >= (2, 3) else torch._utils.is_compiling

if TORCH >= (2, 2):
    register_pytree_node = _pytree.register_pytree_node
else:
    register_pytree_node = _pytree._register_pytree_node


def is_autocast_enabled(device_type: str) -> bool:
    """For "cpu" or "cuda"."""
    if TORCH >= (2, 4):
        return torch.is_autocast_enabled(device_type)
    return torch.is_autocast_cpu_enabled() if device_type == "cpu" else torch.is_autocast_enabled()


def note_write(x: Tensor) -> None:
    """Tells autograd that a kernel has written to `x`."""
    if TORCH >= (2, 1):
        torch.autograd.graph.increment_version(x)
    elif not x.is_inference():
        x.detach()[:0].zero_()  # writes nothing, through a view that shares its version


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if TORCH >= (2, 6):  # 2.4's squares fp16 in fp16, which overflows and gives zeros
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)
