import random

import numpy as np
import pytest
import torch

import lantern_kernels as lk
from support.cases import float64, random_case, scatter
from support.oracle import Oracle, Unsound


def test_random_rows(backend, device):
    compared = 0
    for seed in range(40):
        case, rng = random_case(seed, batch=2, nodes=2), random.Random(seed)
        inputs = {"logits": case.logits, "uncond_logits": case.uncond_logits} | case.settings
        inputs = {
            name: scatter(x.to(device), rng) if isinstance(x, torch.Tensor) else x
            for name, x in inputs.items()
        }
        found = lk.distribution(**inputs, token_range=case.token_range, backend=backend).cpu()
        assert found.dtype == torch.float32
        cond, uncond = float64(case.logits), float64(case.uncond_logits)
        for at in np.ndindex(2, 2):
            oracle = case.oracle(at[0])
            try:
                p = oracle.distribution(
                    oracle.guided(cond[at], None if uncond is None else uncond[at])
                )
            except Unsound:
                assert found[at].isnan().all()
                continue
            if oracle.margin > 1e-5:
                np.testing.assert_allclose(found[at], p, rtol=2e-5, atol=1e-30)
                compared += 1
    assert compared > 140


AWKWARD = {
    "all tied": lambda x: x * 0,
    "two values": lambda x: (x > 0).float(),
    "an outlier below": lambda x: x.index_fill(0, torch.tensor([3]), -1e30),
    "stand-in masks": lambda x: torch.where(x > -0.5, x, -1e4),
    "a span that overflows": lambda x: x.index_put(
        (torch.tensor([0, 1]),), torch.tensor([-3e38, 3e38])
    ),
    "denormals": lambda x: x * 1e-42,
    "signed zeros": lambda x: torch.where(x.abs() > 2, x, x * 0),
    "neighboring floats": lambda x: torch.where(x > 3, -90.0, 1 + (x * 2).round() * 2**-23),
    "the highest a block apart": lambda x: x + 9 * (torch.arange(len(x)) % 2048 < 80),
    "fewer unmasked than k": lambda x: torch.where(x > 2, x, -torch.inf),
}


@pytest.mark.parametrize("width", [6000, 30_000])
@pytest.mark.parametrize("name", AWKWARD)
def test_top_k_is_exact_on_awkward_rows(name, width, backend, device):
    torch.manual_seed(0)
    logits = AWKWARD[name](torch.randn(width))
    # At this temperature no kept token underflows, so the support shows what top-k kept.
    p = lk.distribution(logits[None].to(device), top_k=1000, temperature=3e38, backend=backend)
    kept = (logits >= logits.sort().values[-1000]) & (logits > -torch.inf)
    if name == "a span that overflows":
        kept[0] = False
    assert torch.equal(p[0].cpu() > 0, kept)


@pytest.mark.parametrize("width", [16384, 30_000])
@pytest.mark.parametrize("top_p", [1e-30, 0.5, 0.99])
def test_top_p_on_long_rows_with_ties(width, top_p, backend, device):
    torch.manual_seed(0)
    logits = (torch.randn(1, width) * 2).bfloat16()
    expected = Oracle(top_p=top_p).distribution(float64(logits)[0])
    found = lk.distribution(logits.to(device), top_p=top_p, backend=backend)
    np.testing.assert_allclose(found[0].cpu(), expected, rtol=2e-5)


def test_a_scale_of_one_keeps_ties(backend, device):
    cond, uncond = torch.tensor([[[0.1, 0.1, -3]], [[1000.0, -0.3, 7]]], device=device)
    p = lk.distribution(cond, uncond_logits=uncond, top_k=1, backend=backend)
    assert p.tolist() == [[0.5, 0.5, 0]]


def test_a_tiny_temperature_is_not_greedy(backend, device):
    logits = torch.tensor([[5.0, 9, 9, -1]], device=device)
    assert lk.distribution(logits, temperature=1e-60, backend=backend).tolist() == [
        [0, 0.5, 0.5, 0]
    ]


def test_shapes_and_bad_rows(backend, device):
    logits = torch.zeros(2, 3, 2, 4, device=device)
    logits[0, 1, 1, 2] = torch.inf
    p = lk.distribution(logits, top_p=torch.tensor([1, 2.0], device=device), backend=backend)
    expected = torch.full_like(logits, 0.25)
    expected[0, 1, 1] = expected[1] = torch.nan
    torch.testing.assert_close(p, expected, equal_nan=True)
    assert lk.distribution(logits[0, 0, 0], backend=backend).tolist() == [0.25] * 4
    assert lk.distribution(logits[:0], backend=backend).shape == (0, 3, 2, 4)
