"""Checks the requests, runs the walk that each needs, and packs the verdict."""

from typing import Any

import torch
from torch import Tensor

from ..core import rules
from ..core.arguments import Drafts, Pooling, Target
from ..core.mode import may_read
from ..core.verdict import Status
from . import greedy_walk, sampled_walk
from .aggregate import read_rule, valid_budgets
from .distribution import read_filters
from .drafts import Rows, Trees, Walk, read_trees, rows_of
from .tree import trees_at_once

# A CPU takes a few requests at a time. Their rows then stay in its cache, and fewer of them are
# carried along while the longest path is walked.
_CPU_ENTRIES = 2**16


def pack(trees: Trees, walk: Walk, status: Tensor, lo: int) -> Tensor:
    status = torch.where((status == 0) & ~walk.sound[:, 0], int(Status.BAD_LOGITS), status)
    ok = (status == 0)[:, None]
    index = torch.arange(trees.column.shape[1], device=status.device)
    on_path = rows_of(trees.ancestors, walk.end) & ok[..., None]  # [B,1,N]
    length = on_path.sum(2)
    path = ((on_path & (trees.depth[:, None] == index[:, None])) * index).sum(2)
    tokens = torch.where(index == length - 1, walk.fresh, trees.column.gather(1, path).roll(-1, 1))
    tokens, path = (torch.where(index < length, x, -1) for x in (tokens + lo, path))
    return torch.cat([x.flatten() for x in (tokens, path, length, walk.relaxed * ok, status)])


def _requests(group: Any, part: slice) -> Any:
    """Some requests of a `Target` or `Drafts` whose tensors all start with B."""
    return type(group)(*(x[part] if isinstance(x, Tensor) else x for x in group))


def _in_parts(target: Target, drafts: Drafts, pooling: Pooling, size: int) -> list[Tensor]:
    batch, nodes = drafts.tokens.shape
    if drafts.parents is not None:
        drafts = drafts._replace(parents=drafts.parents.expand(batch, nodes))
    fields = []
    spent = []
    for first in range(0, batch, size):
        part = slice(first, first + size)
        count = min(size, batch - first)
        rule = pooling
        if isinstance(pooling.budget, Tensor):
            rule = pooling._replace(budget=pooling.budget[part])
        packed, *rest = verify(_requests(target, part), _requests(drafts, part), rule)
        fields.append(packed.split([count * nodes] * 2 + [count] * 3))
        spent += rest
    packed = torch.cat([part[field] for field in range(5) for part in fields])
    return [packed, torch.cat(spent)] if spent else [packed]


def verify(target: Target, drafts: Drafts, pooling: Pooling) -> list[Tensor]:
    """The verdict's integers as one tensor, and under BoundedTV `spent` as a second."""
    tokens, parents, probs, uniforms, max_depth, max_children = drafts
    batch, nodes = tokens.shape
    lo = target.lo
    hi = target.hi
    size = trees_at_once(nodes)
    if may_read(tokens):
        size = min(size, max(1, _CPU_ENTRIES // (hi - lo)))
    if batch > size:
        return _in_parts(target, drafts, pooling, size)

    filters, valid = read_filters(target)
    if isinstance(pooling.budget, Tensor):
        valid = valid & valid_budgets(pooling.kind, pooling.budget)
    if uniforms is not None:
        valid = valid & ((uniforms >= 0) & (uniforms < 1)).all(1)
    uncond, probs = (None if x is None else x[..., lo:hi] for x in (target.uncond, probs))
    rows = Rows(target.logits[..., lo:hi], uncond, probs, filters)
    rule = read_rule(pooling, lo)
    trees = read_trees(tokens, parents, lo, hi, max_depth, max_children)
    status = torch.where(valid, trees.status, int(Status.BAD_PARAMETER))
    ok = (status == 0)[:, None]

    # Without bounds the loops could take N * N / 2 rounds, which is worse than waiting for a GPU.
    early = may_read(tokens, wait=max(max_depth, max_children) >= nodes)
    temperature = target.temperature
    if not isinstance(temperature, Tensor) and temperature == 0:
        walk = greedy_walk.walk(rows, trees, rule, ok, early)
    else:
        assert uniforms is not None
        greedy = ok & (isinstance(temperature, Tensor) and temperature[:, None] == 0)
        walk = sampled_walk.walk(
            rows, trees, uniforms, rule, ok & ~greedy, max_depth, max_children, early
        )
        if isinstance(temperature, Tensor):
            other = greedy_walk.walk(rows, trees, rule, greedy, early)
            walk = Walk(*[torch.where(greedy, other[i], walk[i]) for i in range(len(walk))])
    packed = pack(trees, walk, status, lo)
    if pooling.kind != rules.BOUNDED_TV:
        return [packed]
    return [packed, torch.where(walk.sound, walk.spent, 0.0).contiguous()]
