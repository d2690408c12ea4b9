"""What torch has renamed since 2.0, under its present names."""

import torch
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
