"""Launches csrc/cpu/drafting.cpp."""

import torch
from torch import Tensor

from .extension import native


def likeliest(probs: Tensor, above: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    shape = (*probs.shape[:2], k)
    tokens = probs.new_empty(shape, dtype=torch.int64)
    scores = probs.new_empty(shape)
    native.likeliest(probs=probs, above=above, tokens=tokens, scores=scores)
    return tokens, scores


def gather_inputs(
    table: Tensor, ids: Tensor, tokens: Tensor, picks: Tensor, states: Tensor, parents: Tensor
) -> Tensor:
    out = states.new_empty((states.shape[0], picks.shape[1], 2 * states.shape[2]))
    native.gather_inputs(
        table=table, ids=ids, tokens=tokens, picks=picks, states=states, parents=parents, out=out
    )
    return out
