"""A model's products, norms and activations.

They run hundreds of times a step, so their checks are few comparisons on the way to a kernel.
"""

import torch
from torch import Tensor, nn

from ..core import checks
from ..dispatch import backends, library
from ..reference import layers as reference
from ..reference import packing
from .packing import PackedWeight

_linear = library.define(reference.linear, reference.linear)
_linear_float32 = library.define(reference.linear_float32, reference.linear_float32)
_packed_linear = library.define(packing.packed_linear, packing.packed_linear)
_add_norm = library.define(reference.add_norm, reference.add_norm)
_swiglu = library.define(reference.swiglu, reference.swiglu)
_gelu = library.define(reference.gelu, reference.gelu)

PLAIN_TYPES = (Tensor, nn.Parameter)


def is_batch_invariant(device: torch.device | str) -> bool:
    """Whether on `device` a row's result is the same, bit for bit, in any batch and on any threads.

    That holds for this module's operations and for `tree_attention`, in any tree, where the `cpu`
    back end runs them: on a CPU with the extension built, for calls that need no gradient.
    """
    return backends.why_not("cpu", torch.device(device)) is None


def check_floats(name: str, value: object, columns: int | None = None) -> None:
    """A floating-point tensor [...,columns]."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if not value.dtype.is_floating_point:
        raise TypeError(f"{name} must be floating-point, not {value.dtype}")
    shape = value.shape
    if not shape or (columns is not None and shape[-1] != columns):
        wanted = "width" if columns is None else columns
        raise ValueError(f"{name} must have shape [...,{wanted}], not {list(shape)}")


def check_shape(name: str, value: object, shape: tuple[int, ...]) -> None:
    """A floating-point tensor of this shape."""
    if not (isinstance(value, Tensor) and value.shape == shape and value.dtype.is_floating_point):
        check_floats(name, value)
        assert isinstance(value, Tensor)
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(value.shape)}")


def check_eps(eps: float) -> None:
    if not isinstance(eps, (float, int)):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not 0 <= eps <= checks.MAX_FLOAT:
        raise ValueError(f"eps must be finite and at least 0, not {eps}")


def needs_torch(backend: str, x: Tensor, *others: Tensor | None) -> bool:
    """Whether the call needs what only PyTorch's own operations have, and so the reference.

    That is a gradient, mixed dtypes as under autocast, float64, or a tensor subclass such as a
    quantized weight. Tensors on two devices go there too, for PyTorch to refuse.
    """
    dtype = x.dtype
    device = x.device
    grad = torch.is_grad_enabled()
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
    if backend in backends.FUSED:
        raise RuntimeError(
            f"the {backend} back end takes plain tensors of one device and one dtype of at most 32 "
            "bits, and has no gradient; pass backend='auto'"
        )
    if backend not in ("auto", "reference"):
        raise ValueError(f"backend must be 'auto' or one of {backends.NAMES}, not {backend!r}")
    return True


def _only_torch(x: Tensor, backend: str) -> bool:
    """For an operation where PyTorch's own is the best, except on a CPU."""
    return not x.is_cpu and backend == "auto"


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """`F.linear`: [...,N] from `x` [...,K], `weight` [N,K] and `bias` [N].

    On a CPU, a weight from `pack` is the faster. On a GPU the product is PyTorch's, unless it has
    16-bit inputs and fp32 outputs. A call that needs a gradient is PyTorch's too.

    Args:
        out_dtype: `torch.float32` keeps the sums of a 16-bit product as they are, which a model's
            head should. By default they are rounded to the dtype of `x`.
    """
    if not isinstance(weight, PackedWeight):
        check_floats("weight", weight)
        if weight.ndim != 2:
            raise ValueError(f"weight must have shape [N,K], not {list(weight.shape)}")
    outputs, inputs = weight.shape
    check_floats("x", x, inputs)
    if bias is not None:
        check_shape("bias", bias, (outputs,))
    in_float32 = out_dtype is not None
    if in_float32 and out_dtype != torch.float32:
        raise TypeError(f"out_dtype must be None or torch.float32, not {out_dtype}")

    if isinstance(weight, PackedWeight):
        panels, scales, _ = weight
        arguments = (x, panels, scales, bias, outputs, in_float32)
        if needs_torch(backend, x, panels if scales is None else scales, bias):
            return packing.packed_linear(*arguments)
        return _packed_linear(*arguments, backend)
    plain = needs_torch(backend, x, weight, bias)
    if not in_float32:
        if plain or _only_torch(x, backend):
            return reference.linear(x, weight, bias)
        return _linear(x, weight, bias, backend)
    if plain or (x.dtype == torch.float32 and _only_torch(x, backend)):
        return reference.linear_float32(x, weight, bias)
    return _linear_float32(x, weight, bias, backend)


def add_norm(
    x: Tensor, change: Tensor | None, weight: Tensor, eps: float, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """x + change, and its RMS norm times `weight` [width].

    `x`, `change` and both results are [...,width]. A `change` of None adds nothing.
    """
    check_floats("x", x)
    shape = x.shape
    check_shape("weight", weight, shape[-1:])
    if change is not None:
        check_shape("change", change, shape)
    check_eps(eps)
    if needs_torch(backend, x, change, weight):
        out = reference.add_norm(x, change, weight, eps)
    else:
        out = _add_norm(x, change, weight, float(eps), backend)
    return x if change is None else out[1], out[0]


def swiglu(x: Tensor, *, backend: str = "auto") -> Tensor:
    """silu(gate) * up [...,inner], where `x` [...,2*inner] holds gate and then up."""
    check_floats("x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even number of columns, not {x.shape[-1]}")
    return reference.swiglu(x) if needs_torch(backend, x) else _swiglu(x, backend)


def gelu(x: Tensor, *, approximate: str = "none", backend: str = "auto") -> Tensor:
    """`F.gelu` of `x` [...,width]. Only a CPU has a kernel, whose bits do not follow the batch."""
    check_floats("x", x)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    if _only_torch(x, backend) or needs_torch(backend, x):
        return reference.gelu(x, approximate == "tanh")
    return _gelu(x, approximate == "tanh", backend)
