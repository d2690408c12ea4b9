"""The target distribution on its own."""

import torch
from torch import Tensor

from ..core import checks
from ..core.arguments import Target
from ..dispatch import library
from ..reference import distribution as reference
from . import settings
from .rows import as_rows


def _fake(target: Target) -> Tensor:
    return target.logits.new_empty(target.logits.shape, dtype=torch.float32)


_call = library.define(reference.distribution, _fake)


def distribution(
    logits: Tensor,
    *,
    uncond_logits: Tensor | None = None,
    cfg_scale: float | Tensor = 1.0,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    token_range: tuple[int, int] | None = None,
    backend: str = "auto",
) -> Tensor:
    """The probabilities that `verify` tests against: fp32, in the shape of `logits` [B,...,V].

    The arguments are `verify`'s. At temperature 0 this is the unfiltered softmax. A row to which
    `verify` would give BAD_PARAMETER or BAD_LOGITS is NaN.
    """
    checks.tensor("logits", logits, checks.FLOATS, layout="[...,V]")
    if uncond_logits is not None:
        checks.tensor("uncond_logits", uncond_logits, checks.FLOATS, logits.shape, logits.device)
        uncond_logits = as_rows(uncond_logits)
    target = settings.target(
        as_rows(logits), uncond_logits, cfg_scale, temperature, top_k, top_p, token_range
    )
    return _call(target, backend).view(logits.shape)
