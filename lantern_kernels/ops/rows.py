"""Operations on single rows see every shape as [requests, rows, columns]."""

import math

from torch import Tensor

from ..core import checks


def as_rows(x: Tensor) -> Tensor:
    batch = x.shape[0] if x.ndim > 1 else 1
    return x.reshape(batch, math.prod(x.shape[1:-1]), x.shape[-1])


def check_beside(probs: Tensor, name: str, other: Tensor) -> None:
    """Checks `probs` [...,V], and that `other` is [...,M] on its device."""
    checks.tensor("probs", probs, checks.FLOATS, layout="[...,V]")
    checks.size("probs", "columns", probs.shape[-1], checks.MAX_VOCABULARY)
    checks.tensor(name, other, (other.dtype,), (*probs.shape[:-1], other.shape[-1]), probs.device)
