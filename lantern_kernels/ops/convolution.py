"""A pixel decoder's convolution, with the operations that come before and after it."""

from torch import Tensor, nn

from ..dispatch import library
from ..reference import convolution as reference
from .layers import check_floats, check_shape, needs_torch

_conv3x3 = library.define(reference.conv3x3, reference.conv3x3)


def conv3x3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: nn.GroupNorm | None = None,
    upsample: bool = False,
    residual: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`F.conv2d` of `x` [B,C,H,W] with `weight` [K,C,3,3], `bias` [K] and a padding of 1.

    Only a CPU has a kernel, for fp32, and its result is in the channels-last memory format.

    Args:
        norm: convolve silu(norm(x)). It must have a weight and a bias.
        upsample: first double the height and the width, by repeating each pixel.
        residual: added to the result, whose shape it has.
    """
    check_floats("x", x)
    check_floats("weight", weight)
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"x must have shape [B,C,H,W], not {list(x.shape)}")
    batch, inputs, height, width = x.shape
    outputs = len(weight)
    check_shape("weight", weight, (outputs, inputs, 3, 3))
    if bias is not None:
        check_shape("bias", bias, (outputs,))
    if residual is not None:
        scale = 2 if upsample else 1
        check_shape("residual", residual, (batch, outputs, scale * height, scale * width))
        residual = residual.permute(0, 2, 3, 1)
    normalization: tuple[Tensor | None, Tensor | None, int, float] = (None, None, 1, 0.0)
    if norm is not None:
        check_shape("norm.weight", norm.weight, (inputs,))
        check_shape("norm.bias", norm.bias, (inputs,))
        if norm.num_groups < 1 or inputs % norm.num_groups:
            raise ValueError(f"norm's {norm.num_groups} groups do not divide {inputs} channels")
        normalization = (norm.weight, norm.bias, norm.num_groups, float(norm.eps))

    arguments = (x.permute(0, 2, 3, 1), weight, bias, *normalization, bool(upsample), residual)
    no_kernel = backend == "auto" and not x.is_cpu
    if no_kernel or needs_torch(backend, x, weight, bias, *normalization[:2], residual):
        out = reference.conv3x3(*arguments)
    else:
        out = _conv3x3(*arguments, backend)
    return out.permute(0, 3, 1, 2)
