"""Drawing sibling drafts in the way that `verify` assumes."""

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import sample as reference
from .rows import as_rows, check_beside


def _fake(probs: Tensor, uniforms: Tensor) -> Tensor:
    return probs.new_empty(uniforms.shape, dtype=torch.int64)


_call = library.define(reference.sample, _fake)


def sample(probs: Tensor, uniforms: Tensor, *, backend: str = "auto") -> Tensor:
    """Draws M tokens from each row of `probs` [...,V] without replacement, in draw order.

    Draw i is the lowest id at which the remaining tokens' cumulative share exceeds entry i of
    `uniforms`, fp32 [...,M] in [0,1). Returns int64 [...,M], with -1 once no token is left.
    Entries of `probs` that are not positive and finite are never drawn.
    """
    checks.tensor("uniforms", uniforms, (torch.float32,), layout="[...,M]")
    check_beside(probs, "uniforms", uniforms)
    checks.size("uniforms", "draws a row", uniforms.shape[-1], checks.MAX_NODES)
    return _call(as_rows(probs), as_rows(uniforms), backend).view(uniforms.shape)
