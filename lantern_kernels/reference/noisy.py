"""The best tokens under shared noise, and the walk along a tree that follows them."""

import torch
from torch import Tensor

from ..core.arguments import Drafts, Target
from ..core.checks import MAX_FLOAT
from ..core.mode import may_read
from ..core.verdict import Status
from .distribution import Filters, guide, read_filters, truncate
from .drafts import Rows, Trees, Walk, read_trees
from .noise import gumbel
from .verify import pack

_UNKNOWN = -2  # in place of a row's best column


def _best(
    z: Tensor, sound: Tensor, filters: Filters, seeds: Tensor, positions: Tensor, lo: int, k: int
) -> tuple[Tensor, Tensor]:
    """The k best tokens of each row of z [B,M,V] and their scores; -1 and NaN if not `sound`."""
    temperature = filters.temperature
    if not isinstance(temperature, Tensor):
        temperature = torch.full((), temperature, dtype=torch.float32, device=z.device)
    z = torch.where(sound[..., None], truncate(z, filters), -torch.inf)
    ids = torch.arange(z.shape[-1], device=z.device)
    if z.numel() and may_read(z):  # noise is expensive, and only survivors need it
        z, ids = z.topk(max(1, int((z > -torch.inf).sum(-1).max())), sorted=False)
    scores = z - z.amax(-1, keepdim=True)
    if isinstance(filters.temperature, Tensor) or filters.temperature > 0:
        rate = (torch.ones_like(temperature) / temperature).clamp(max=MAX_FLOAT)
        noisy = scores * rate + gumbel(seeds, positions, ids + lo)
        scores = torch.where(temperature > 0, noisy, scores)
    ids = (ids + lo).float()
    tokens = []
    best = []
    for _ in range(k):  # `topk` would not give a tie to the lowest id
        best.append(scores.amax(-1, keepdim=True))
        tokens.append(torch.where(scores == best[-1], ids, torch.inf).amin(-1, keepdim=True))
        scores = torch.where(ids == tokens[-1], -torch.inf, scores)
    scores = torch.where(sound[..., None], torch.cat(best, -1), torch.nan)
    return torch.where(scores > -torch.inf, torch.cat(tokens, -1), -1).long(), scores


def _only(rows: Tensor, tokens: Tensor, scores: Tensor) -> list[Tensor]:
    """Empties the results but for `rows`, bool [B,M]."""
    kept = rows[..., None]
    return [torch.where(kept, x, no).contiguous() for x, no in ((tokens, -1), (scores, -torch.inf))]


def _rows(target: Target) -> tuple[Rows, Tensor]:
    filters, valid = read_filters(target)
    columns = slice(target.lo, target.hi)
    uncond = None if target.uncond is None else target.uncond[..., columns]
    return Rows(target.logits[..., columns], uncond, None, filters), valid


def noisy_top_k(target: Target, seeds: Tensor, positions: Tensor, k: int) -> list[Tensor]:
    rows, valid = _rows(target)
    z, sound = guide(rows.logits, rows.uncond, rows.filters.cfg_scale)
    found = _best(z, sound & valid[:, None], rows.filters, seeds, positions, target.lo, k)
    return _only(positions >= 0, *found)


def _end(trees: Trees, best: Tensor) -> Tensor:
    """[B,1]: the node where a walk stops, given each row's `best` column [B,N]."""
    index = torch.arange(best.shape[1], device=best.device)
    passed = trees.children.any(1) & (trees.column == best.gather(1, trees.parent))
    reached = ~(trees.ancestors & ~(passed | (index == 0))[:, None]).any(2)
    return (reached * index).amax(1, keepdim=True)


def verify_with_noise(
    target: Target, drafts: Drafts, seeds: Tensor, position: Tensor, keep: int
) -> list[Tensor]:
    """The verdict's integers as one tensor; with `keep`, then each node's tokens and scores."""
    rows, valid = _rows(target)
    lo = target.lo
    bounds = drafts.max_depth, drafts.max_children
    trees = read_trees(drafts.tokens, drafts.parents, lo, target.hi, *bounds)
    status = torch.where(valid & (position >= 0), trees.status, int(Status.BAD_PARAMETER))
    ok = (status == 0)[:, None]
    positions = position[:, None] + trees.depth
    kept = []
    if keep or not may_read(status):
        z, sound = guide(rows.logits, rows.uncond, rows.filters.cfg_scale)
        tokens, scores = _best(z, sound & ok, rows.filters, seeds, positions, lo, max(keep, 1))
        best = tokens[..., 0] - lo
        if keep:
            padding = (drafts.tokens == -1) & (torch.arange(z.shape[1], device=z.device) > 0)
            kept = _only(ok & ~(trees.ancestors & padding[:, None]).any(2), tokens, scores)
        end = _end(trees, best)
    else:
        best = torch.full_like(trees.column, _UNKNOWN)
        end = torch.zeros_like(trees.column[:, :1])
        while (best.gather(1, end) == _UNKNOWN).any():
            z, sound = rows.guided(end)
            at = positions.gather(1, end)
            token = _best(z, sound & ok, rows.filters, seeds, at, lo, 1)[0][..., 0]
            best = best.scatter(1, end, (token - lo).clamp(min=-1))
            end = _end(trees, best)
    fresh = best.gather(1, end)
    walk = Walk(end, fresh, torch.zeros_like(end), fresh >= 0, fresh)
    return [pack(trees, walk, status, lo), *kept]
