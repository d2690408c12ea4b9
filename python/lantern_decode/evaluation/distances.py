"""How far one set of features [n,F] is from another."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..extras import need
from .rows import Estimate, mean

GROUPS = 10  # of the jackknife
NEIGHBOR = 3  # as in the ADM evaluator


def frechet(ours: Tensor, reference: Tensor) -> Estimate:
    """The error is a jackknife's over `ours`. A sweep's rows share `reference`, so it is fixed."""
    given: Any = nn.Identity()
    given.num_features = ours.shape[1]
    metric = need("torchmetrics.image.fid", "sweep").FrechetInceptionDistance(
        given, reset_real_features=False
    )
    metric.update(reference, real=True)

    def distance(features: Tensor) -> float:
        metric.reset()
        metric.update(features, real=False)
        return float(metric.compute())

    if len(ours) < 3:
        return Estimate(distance(ours))
    groups = min(GROUPS, len(ours))
    # At random, because the prompts come in turns and a regular pattern could follow the classes.
    group = torch.randperm(len(ours), generator=torch.Generator().manual_seed(0)) % groups
    without = mean([distance(ours[group != g]) for g in range(groups)])
    return Estimate(distance(ours), (groups - 1) * (without.error or 0))


def _distances(points: Tensor, others: Tensor) -> Iterator[Tensor]:
    return (torch.cdist(part, others) for part in points.split(1024))  # never all n x n


def _covered(points: Tensor, others: Tensor) -> Estimate:
    """The share of `points` within some other's distance to its third nearest neighbor."""
    rank = min(NEIGHBOR + 1, len(others))  # each is its own nearest
    radii = torch.cat([part.kthvalue(rank).values for part in _distances(others, others)])
    return mean(torch.cat([(part <= radii).any(1) for part in _distances(points, others)]).cpu())


def precision_and_recall(ours: Tensor, reference: Tensor) -> tuple[Estimate, Estimate]:
    """As Kynkäänniemi et al. (2019) define them.

    torch-fidelity has the same, but cannot be imported without torchvision, which pins torch.
    """
    return _covered(ours, reference), _covered(reference, ours)
