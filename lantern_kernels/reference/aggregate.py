"""Pooling a token's neighbors within a budget."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import rules
from ..core.arguments import Pooling, Setting
from .distribution import beside_rows


class Relaxation(NamedTuple):
    """A relaxed rule. Row j and entry j of `neighbors` mean column j + `shift`."""

    kind: int
    neighbors: Tensor
    shift: int
    value: Setting  # delta or the ratio

    def budget(self, own: Tensor) -> Setting:
        """For a first candidate of probability `own`, chosen and not sampled."""
        return (self.value - 1) * own if self.kind == rules.LANTERN_PP else self.value

    def lookup(self, tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Columns [...,k], and which tokens have neighbors.

        An entry that has no mass, being outside the row or the token itself, is column `width`.
        """
        row = tokens - self.shift
        listed = (row >= 0) & (row < len(self.neighbors))
        entries = self.neighbors[torch.where(listed, row, 0)]
        inside = (entries >= max(0, -self.shift)) & (entries < width - self.shift)
        inside = inside & (entries != row[..., None])
        return torch.where(inside, entries + self.shift, width).long(), listed


def read_rule(pooling: Pooling, lo: int) -> Relaxation | None:
    """For rows that start at token `lo`. None if nothing can pool."""
    if pooling.neighbors is None or pooling.neighbors.numel() == 0:
        return None
    value = beside_rows(pooling.budget)
    return Relaxation(pooling.kind, pooling.neighbors, pooling.offset - lo, value)


def valid_budgets(kind: int, budgets: Tensor) -> Tensor:
    if kind == rules.LANTERN_PP:
        return (budgets >= 1) & budgets.isfinite()
    return (budgets >= 0) & (budgets <= 1)


def pool(masses: Tensor, budget: Setting, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """The mass [...] and members [...,k] of the longest prefix of `masses` within `budget`."""
    running = masses.cumsum(-1)
    members = running <= (budget[..., None] if isinstance(budget, Tensor) else budget)
    members = members & allowed[..., None]
    return torch.where(members, running, 0.0).amax(-1), members


def pick(probs: Tensor, columns: Tensor) -> Tensor:
    """`probs` [...,V] at `columns` [...,M], where column V holds 0."""
    width = probs.shape[-1]
    return torch.where(columns < width, probs.gather(-1, columns.clamp(max=width - 1)), 0.0)


def aggregate(probs: Tensor, tokens: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
    width = probs.shape[-1]
    real = (tokens >= 0) & (tokens < width)
    tokens = torch.where(real, tokens, width).long()
    mass = pick(probs, tokens).float()
    count = torch.zeros_like(tokens)
    rule = read_rule(pooling, 0)
    if rule is not None:
        columns, listed = rule.lookup(tokens, width)  # [B,R,M,k]
        masses = pick(probs, columns.flatten(2)).float().reshape(columns.shape)
        pooled, members = pool(masses, rule.budget(mass), real & listed)
        mass = mass + pooled
        count = members.sum(-1)
    if isinstance(pooling.budget, Tensor):
        valid = valid_budgets(pooling.kind, pooling.budget)[:, None, None]
        mass = torch.where(valid, mass, torch.nan)
        count = torch.where(valid, count, 0)
    return mass.contiguous(), count.contiguous()
