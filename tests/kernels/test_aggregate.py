import random

import numpy as np
import pytest
import torch

import lantern_kernels as lk
from support.cases import FLOATS, make_rule, scatter
from support.oracle import Oracle


@pytest.mark.parametrize(("width", "k"), [(7, 3), (300, 100), (5000, 4096)])
@pytest.mark.parametrize(
    ("rule", "values"),
    [("exact", [0, 0]), ("lantern", [0.07, 0.7]), ("lantern++", [1, 9.1]), ("bounded", [0, 0.3])],
)
def test_against_a_loop(width, k, rule, values, backend, device):
    rng = random.Random(width)
    torch.manual_seed(k)
    probs = (torch.randn(2, 2, width) * 2).softmax(-1).to(rng.choice(FLOATS))
    probs[torch.rand(probs.shape) < 0.2] = 0
    tokens = torch.randint(width, (2, 2, 4))
    tokens[0, 0, :3] = torch.tensor([-1, width, 0])
    neighbors = torch.randint(-1, width + 2, (width - 2, k), dtype=torch.int32)
    placed = [scatter(x.to(device), rng) for x in (probs, tokens, neighbors, torch.tensor(values))]
    mass, count = lk.aggregate(*placed[:2], make_rule(rule, *placed[2:], 1), backend=backend)
    assert (mass.dtype, count.dtype) == (torch.float32, torch.int64)
    for b, row, m in np.ndindex(*tokens.shape):
        oracle = Oracle(rule, values[b], neighbors.numpy(), offset=1)
        p, x = probs[b, row].double().numpy(), int(tokens[b, row, m])
        expected = 0, 0
        if 0 <= x < width:
            _, pooled, size = oracle.pool(p, x, oracle.budget(p[x]))
            expected = pytest.approx(p[x] + pooled, rel=1e-5), size
        assert (mass[b, row, m].item(), count[b, row, m].item()) == expected


def test_one_row_and_a_bad_budget(backend, device):
    probs = torch.tensor([0, 0.25, 0.25, 0.5], device=device)
    tokens = torch.tensor([0, 3], device=device)
    neighbors = ((torch.arange(4)[:, None] + torch.arange(1, 4)) % 4).to(device)
    mass, count = lk.aggregate(probs, tokens, lk.Lantern(neighbors, 0.25), backend=backend)
    assert (mass.tolist(), count.tolist()) == ([0.25, 0.75], [1, 2])
    rule = lk.Lantern(neighbors, torch.tensor([2.0], device=device))
    mass, count = lk.aggregate(probs[None], tokens[None], rule, backend=backend)
    assert mass.isnan().all() and not count.any()
