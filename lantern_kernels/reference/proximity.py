"""Nearest codes, a few rows at a time."""

import torch
from torch import Tensor

from ..core import checks
from ..core.mode import may_read


def _nearest(distances: Tensor, k: int) -> Tensor:
    """The k smallest of each row by (distance, id), from float sorts that need not be stable."""
    ids = torch.arange(distances.shape[1], dtype=torch.float32, device=distances.device)
    place = torch.arange(k, device=distances.device)
    values, found = distances.topk(k, largest=False)
    # topk takes any of the codes that tie for last place; swap in those with the lowest ids.
    last = values[:, -1:]
    found = found.float()
    ties = distances == last
    if not may_read(distances) or ties.sum() > len(distances):
        tied = torch.where(ties, ids, torch.inf).topk(k, largest=False).values
        spare = place - (values < last).sum(1, keepdim=True)
        found = torch.where(spare >= 0, tied.gather(1, spare.clamp(min=0)), found)
    # A distance's rank and an id's rank are both below 4,096, so one fp32 key holds the pair.
    rank = (values > values.roll(1, 1)).float().cumsum(1)
    found, order = found.sort(1)
    keys = rank.gather(1, order) * checks.MAX_NEIGHBORS + place
    return found.gather(1, keys.sort(1).indices).int()


def as_points(codes: Tensor, norms: Tensor | None) -> Tensor:
    """Points whose l2 distances order the codes: by angle if `norms` [C] is given.

    Unit vectors order alike under both metrics. A zero code has an infinite norm, and gets an axis
    of its own, which puts it at a right angle to the rest.
    """
    if norms is None:
        return codes
    return torch.cat([codes.float() / norms[:, None], (norms == torch.inf)[:, None].float()], 1)


def proximity_table(codes: Tensor, k: int, norms: Tensor | None) -> Tensor:
    count = len(codes)
    axes = as_points(codes, norms).float().T.contiguous()
    ids = torch.arange(count, device=codes.device)
    step = max(1, (2**18 if codes.is_cpu else 2**22) // count)  # a CPU's cache should hold it
    table = torch.zeros((count, k), dtype=torch.int32, device=codes.device)
    for rows in ids.split(step):
        # Differences, not a matrix product: |a|² - 2ab + |b|² cancels for the nearest codes.
        distances = axes.new_zeros((len(rows), count))
        for mine, axis in zip(axes[:, rows, None], axes, strict=True):
            difference = mine - axis
            distances.add_(difference.mul_(difference))
        distances = torch.where(distances < torch.inf, distances, checks.MAX_FLOAT)
        distances = torch.where(rows[:, None] == ids, torch.inf, distances)
        table.index_copy_(0, rows, _nearest(distances, k))
    return table
