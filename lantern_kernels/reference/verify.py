"""Checks the requests, runs the walk that each needs, and packs the verdict."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..verdict import Status
from . import greedy_walk, sampled_walk
from .aggregate import read_rule, valid_budgets
from .distribution import read_filters, setting
from .drafts import Drafts, Rows, Walk, read_drafts, rows_of
from .mode import may_read

# A CPU takes a few requests at a time. Their rows then stay in its cache, and fewer of them are
# carried along while the longest path is walked.
_CPU_COLUMNS = 2**16


def _pack(drafts: Drafts, walk: Walk, status: Tensor, lo: int) -> Tensor:
    status = torch.where((status == 0) & ~walk.sound[:, 0], int(Status.BAD_LOGITS), status)
    ok = (status == 0)[:, None]
    index = torch.arange(drafts.column.shape[1], device=status.device)
    on_path = rows_of(drafts.ancestors, walk.end) & ok[..., None]  # [B,1,N]
    length = on_path.sum(2)
    path = ((on_path & (drafts.depth[:, None] == index[:, None])) * index).sum(2)
    tokens = torch.where(index == length - 1, walk.fresh, drafts.column.gather(1, path).roll(-1, 1))
    tokens, path = (torch.where(index < length, x, -1) for x in (tokens + lo, path))
    return torch.cat([x.flatten() for x in (tokens, path, length, walk.relaxed * ok, status)])


def verify(
    logits: Tensor,
    uncond: Tensor | None,
    tokens: Tensor,
    parents: Tensor | None,
    uniforms: Tensor | None,
    draft_probs: Tensor | None,
    neighbors: Tensor | None,
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    kind: int,
    offset: int,
    lo: int,
    hi: int,
    max_depth: int,
    max_children: int,
) -> Tensor:
    batch, nodes = tokens.shape
    size = max(1, _CPU_COLUMNS // (hi - lo))
    if batch > size and may_read(tokens):
        parents = None if parents is None else parents.expand_as(tokens)
        inputs, parts = (logits, uncond, tokens, parents, uniforms, draft_probs), []
        for first in range(0, batch, size):
            some: list[Any] = [
                x if x is None else x[first : first + size] for x in (*inputs, *tensors)
            ]
            rest = numbers, kind, offset, lo, hi, max_depth, max_children
            arguments: list[Any] = [*some[:6], neighbors, some[6:], *rest]
            packed, count = verify(*arguments), len(some[0])
            parts.append(packed.split([count * nodes] * 2 + [count] * 3))
        return torch.cat([part[field] for field in range(5) for part in parts])

    filters, valid = read_filters(tensors, numbers, uncond is not None, logits)
    if tensors[4] is not None:
        valid = valid & valid_budgets(kind, tensors[4])
    if uniforms is not None:
        valid = valid & ((uniforms >= 0) & (uniforms < 1)).all(1)
    rule = read_rule(kind, neighbors, offset - lo, setting(tensors[4], numbers[4]))
    uncond, draft_probs = (None if x is None else x[..., lo:hi] for x in (uncond, draft_probs))
    rows = Rows(logits[..., lo:hi], uncond, draft_probs, filters)
    drafts = read_drafts(tokens, parents, lo, hi, max_depth, max_children)
    status = torch.where(valid, drafts.status, int(Status.BAD_PARAMETER))
    ok = (status == 0)[:, None]

    # Without bounds the loops could take N * N / 2 rounds, which is worse than waiting for a GPU.
    early = may_read(tokens, wait=max(max_depth, max_children) >= nodes)
    temperatures = tensors[1]
    if temperatures is None and numbers[1] == 0:
        return _pack(drafts, greedy_walk.walk(rows, drafts, rule, ok, early), status, lo)
    assert uniforms is not None
    greedy = ok & (temperatures is not None and temperatures[:, None] == 0)
    walk = sampled_walk.walk(
        rows, drafts, uniforms, rule, ok & ~greedy, max_depth, max_children, early
    )
    if temperatures is not None:
        other = greedy_walk.walk(rows, drafts, rule, greedy, early)
        walk = Walk(*[torch.where(greedy, other[i], walk[i]) for i in range(4)])
    return _pack(drafts, walk, status, lo)
