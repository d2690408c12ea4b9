"""Whether the reference may look at a tensor's values to stop early."""

import torch
from torch import Tensor

from .versions import get_proxy_mode, is_compiling


def may_read(x: Tensor, *, wait: bool = False) -> bool:
    """True on a CPU, outside any tracer. With `wait`, also on CUDA outside a graph capture."""
    if is_compiling() or torch.jit.is_tracing() or get_proxy_mode() is not None:
        return False
    if type(x) is not Tensor:  # a fake tensor has no values
        return False
    return x.is_cpu or (wait and x.is_cuda and not torch.cuda.is_current_stream_capturing())
