"""Bounded aggregation on its own, for decoders that keep their acceptance loop."""

from typing import Any

import torch
from torch import Tensor

from ..core import checks, rules
from ..dispatch import library
from ..reference import aggregate as reference
from .rows import as_rows, check_beside


def _fake(probs: Tensor, tokens: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    mass = probs.new_empty(tokens.shape, dtype=torch.float32)
    return mass, torch.empty_like(mass, dtype=torch.int64)


_call = library.define(reference.aggregate, _fake)


def aggregate(
    probs: Tensor, tokens: Tensor, rule: rules.Rule, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Pools each of `tokens` [...,M] with its neighbors under `probs` [...,V], independently.

    Returns fp32 `mass`, the token's probability plus its pool's, and int64 `count`, the neighbors
    in the pool, each [...,M]. A token outside the vocabulary, such as -1, gives zeros. A token
    that is listed among its own neighbors is counted there, with no mass. A [B] budget follows the
    first dimension, and one that is out of range gives NaN and 0.
    """
    checks.tensor("tokens", tokens, checks.INDICES, layout="[...,M]")
    check_beside(probs, "tokens", tokens)
    rules.check(rule)
    rows = as_rows(probs)
    mass, count = _call(rows, as_rows(tokens), rule._pooling(len(rows), probs.device), backend)
    return mass.view(tokens.shape), count.view(tokens.shape)
