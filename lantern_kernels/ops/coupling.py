"""Jacobi decoding's coupling: redraws guesses as seldom as a new distribution allows."""

from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import coupling as reference

_FLOAT32 = (torch.float32,)


def _fake(p: Tensor, q: Tensor, guess: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return p.new_empty(guess.shape, dtype=torch.int64), p.new_empty(p.shape)


_call = library.define(reference.couple, _fake)


def couple(
    p: Tensor,
    q: Tensor,
    guess: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
    shift: Tensor | None = None,
    fill: Tensor | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Turns each `guess` [B,N], a draw from `q` [B,N,V], into a draw from `p`.

    As in `verify`, entry 1 of its `uniforms` [B,N,2] tests the guess, and entry 0 redraws it from
    the positive part of p - q. At a `temperature` [B] of 0 it becomes p's argmax.

    The window then slides: entry i comes from entry i + `shift` [B]. Past the end it is `fill`
    [B,N] at i, or else the last entry, with certainty. A row of p that is NaN makes 0 certain.

    Returns the new guesses, and the distributions that they follow.
    """
    checks.tensor("p", p, _FLOAT32, layout="[B,N,V]")
    batch, nodes, columns = p.shape
    device = p.device
    checks.size("p", "columns", columns, checks.MAX_VOCABULARY)
    checks.tensor("q", q, _FLOAT32, p.shape, device)
    checks.tensor("guess", guess, checks.INDICES, (batch, nodes), device)
    checks.tensor("uniforms", uniforms, _FLOAT32, (batch, nodes, 2), device)
    checks.tensor("temperature", temperature, _FLOAT32, (batch,), device)
    if shift is not None:
        checks.tensor("shift", shift, checks.INDICES, (batch,), device)
    if fill is not None:
        checks.tensor("fill", fill, checks.INDICES, (batch, nodes), device)
    return _call(p, q, guess, uniforms, temperature, shift, fill, backend)
