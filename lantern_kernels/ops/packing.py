"""Weights laid out once for the `cpu` back end's products."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..cpu import packing as cpu
from ..dispatch import backends
from ..reference import packing as reference

_DTYPES = (torch.int16, *checks.FLOATS)


class PackedWeight(NamedTuple):
    """What `pack` makes of a weight [N,K]. It runs on any CPU, and `linear` takes it.

    Attributes:
        panels: the weight's entries in another order, and zeros.
        scales: fp32 [N], what 1 stands for in each row of int16 panels. None for floats.
        shape: (N, K).
    """

    panels: Tensor
    scales: Tensor | None
    shape: tuple[int, int]

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and the bias that go with it: fp32 for int16 panels."""
        return self.panels.dtype if self.scales is None else torch.float32

    def unpack(self) -> Tensor:
        """The weight [N,K] in `dtype`, with the rounding that packing gave it."""
        return reference.unpack(self.panels, self.scales, *self.shape)


def pack(
    weight: Tensor, dtype: torch.dtype | None = None, *, backend: str = "auto"
) -> PackedWeight:
    """Copies `weight` [N,K] into the layout in which a CPU multiplies fastest.

    Args:
        weight: fp32, bf16 or fp16, on the CPU. K is at most 2**24.
        dtype: one of those, by default the weight's own, or `torch.int16`. In int16, each row of
            the weight and of the activations is scaled and rounded, so that no sum can overflow.
            An output then errs by about 1e-5 times the product of the two rows' norms.
    """
    checks.tensor("weight", weight, checks.FLOATS, layout="[N,K]")
    if not weight.is_cpu:
        raise ValueError(f"weight is on {weight.device}, and only a CPU has packed products")
    if weight.shape[1] > reference.MAX_INPUTS:
        raise ValueError(
            f"weight may have {reference.MAX_INPUTS:,} columns, not {weight.shape[1]:,}"
        )
    dtype = weight.dtype if dtype is None else dtype
    if dtype not in _DTYPES:
        raise TypeError(f"dtype must be {' or '.join(map(str, _DTYPES))}, not {dtype}")
    native = backends.choose("packed_linear", backend, weight.device) == "cpu"
    panels, scales = (cpu if native else reference).pack(weight.detach(), dtype)
    return PackedWeight(panels, scales, (weight.shape[0], weight.shape[1]))
