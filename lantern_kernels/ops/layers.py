"""A Llama block's products, norms and activation. Private: lantern_decode's models use them.

They run hundreds of times a step, so they check only what keeps a kernel inside its tensors.
"""

import sys

import torch
from torch import Tensor, nn

from ..core import checks
from ..dispatch import library
from ..reference import layers as reference

_linear = library.define(reference.linear, reference.linear)
_add_norm = library.define(reference.add_norm, reference.add_norm)
_swiglu = library.define(reference.swiglu, reference.swiglu)

PLAIN_TYPES = (Tensor, nn.Parameter)
_FEW_ROWS = 32


def _matrix_dtypes() -> frozenset[torch.dtype]:
    """The dtypes for which PyTorch may use matrix instructions of this CPU, which ours does not."""
    has = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    features = {
        torch.bfloat16: has.get("amx_bf16") or has.get("avx512_bf16") or has.get("bf16"),
        torch.float16: has.get("amx_fp16"),
        torch.float32: sys.platform == "darwin",  # through Accelerate
    }
    return frozenset(dtype for dtype, found in features.items() if found)


_MATRIX_DTYPES = _matrix_dtypes()


def left_to_torch(x: Tensor) -> bool:
    """Whether products of `x` have rows enough for this CPU's matrix instructions to pay."""
    return x.dtype in _MATRIX_DTYPES and x.numel() > _FEW_ROWS * x.shape[-1]


def needs_torch(backend: str, x: Tensor, *others: Tensor | None) -> bool:
    """Whether the call needs what only PyTorch's own operations have, and so the reference.

    That is a gradient, mixed dtypes as under autocast, float64, or a tensor subclass such as a
    quantized weight. Tensors on two devices go there too, for PyTorch to refuse.
    """
    dtype, device, grad = x.dtype, x.device, torch.is_grad_enabled()
    for tensor in (x, *others):
        if tensor is not None and (
            tensor.dtype != dtype
            or tensor.device != device
            or type(tensor) not in PLAIN_TYPES
            or (grad and tensor.requires_grad)
        ):
            break
    else:
        if dtype in checks.FLOATS:
            return False
    if backend not in ("auto", "reference"):
        raise RuntimeError(
            f"the {backend} back end takes plain tensors of one device and one dtype of at most 32 "
            "bits, and has no gradient; pass backend='auto'"
        )
    return True


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """`F.linear` for `x` [...,K] and `weight` [N,K].

    Only a CPU has a kernel. Where it has matrix instructions, `auto` leaves them the products of
    more than 32 rows, for which arithmetic is the limit.
    """
    if not x.is_cpu or needs_torch(backend, x, weight, bias):
        return reference.linear(x, weight, bias)
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"x {list(x.shape)} or bias does not fit weight {list(weight.shape)}")
    if backend == "auto" and left_to_torch(x):
        backend = "reference"
    return _linear(x, weight, bias, backend)


def add_norm(
    x: Tensor, change: Tensor | None, weight: Tensor, eps: float, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """x + change, and its RMS norm times `weight`. Each is [...,width]; None is no change."""
    shape = x.shape
    if weight.shape != shape[-1:] or (change is not None and change.shape != shape):
        raise ValueError(f"change or weight does not fit x {list(shape)}")
    if needs_torch(backend, x, change, weight):
        out = reference.add_norm(x, change, weight, eps)
    else:
        out = _add_norm(x, change, weight, eps, backend)
    return x if change is None else out[1], out[0]


def swiglu(x: Tensor, backend: str = "auto") -> Tensor:
    """silu(gate) * up [...,inner], where `x` [...,2*inner] holds gate and then up."""
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even number of columns, not {x.shape[-1]}")
    return reference.swiglu(x) if needs_torch(backend, x) else _swiglu(x, backend)
