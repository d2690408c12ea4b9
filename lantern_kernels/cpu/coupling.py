"""Launches csrc/cpu/coupling.cpp."""

import torch
from torch import Tensor

from .extension import native


def couple(
    p: Tensor,
    q: Tensor,
    guess: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
    shift: Tensor | None,
    fill: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens = p.new_empty(guess.shape, dtype=torch.int64)
    probs = p.new_empty(p.shape)
    native.couple(
        p=p,
        q=q,
        guess=guess,
        uniforms=uniforms,
        temperature=temperature,
        shift=shift,
        fill=fill,
        tokens=tokens,
        probs=probs,
    )
    return tokens, probs
