"""The target distribution on its own."""

from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..reference import distribution as reference
from . import library, settings
from .rows import as_rows


def _fake(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=torch.float32)


_call = library.define(
    "distribution(Tensor logits, Tensor? uncond, Tensor?[] tensors, float[] numbers, SymInt lo, "
    "SymInt hi, str backend) -> Tensor",
    reference.distribution,
    _fake,
    ("cuda", "triton"),
)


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
    lo, hi = settings.columns(logits.shape[-1], token_range)
    rows, guided = as_rows(logits), uncond_logits is not None
    if uncond_logits is not None:
        checks.tensor("uncond_logits", uncond_logits, checks.FLOATS, logits.shape, logits.device)
        uncond_logits = as_rows(uncond_logits)
    tensors, numbers = settings.split(
        rows.shape[0], logits.device, guided, cfg_scale, temperature, top_k, top_p
    )
    return _call(rows, uncond_logits, tensors, numbers, lo, hi, backend).view(logits.shape)
