"""The highest ids of the largest vocabulary, in the operations that pack or mark ids."""

import pytest
import torch

import lantern_kernels as lk
from lantern_kernels.ops.drafting import likeliest

WIDTH = 524_288
IDS = [5, 2**18 + 5, WIDTH - 1]  # the first two differ in the top bit alone


def row(device):
    probs = torch.zeros(WIDTH, device=device)
    probs[IDS] = torch.tensor([0.2, 0.3, 0.5], device=device)
    return probs


@pytest.mark.parametrize("temperature", [0, 1])
def test_siblings_that_differ_in_the_top_bit(temperature, backend, device):
    logits = row(device).log()
    if not temperature:
        logits[IDS[1]] = 0
    verdict = lk.verify(
        logits.expand(1, 3, -1),
        torch.tensor([[0, *IDS[:2]]], device=device),
        torch.tensor([-1, 0, 0], device=device),
        temperature=temperature,
        uniforms=torch.tensor([[0.9, 0.21, 0.37]], device=device),
        backend=backend,
    )
    assert verdict.tolist() == [[IDS[1], IDS[2] if temperature else IDS[1]]]


def test_the_likeliest_tokens(fused_or_reference, device):
    tokens, _ = likeliest(row(device)[None, None], None, 3, backend=fused_or_reference)
    assert tokens.flatten().tolist() == IDS[::-1]


def test_one_more_column_is_refused():
    with pytest.raises(ValueError, match="524,288 columns"):
        lk.distribution(torch.zeros(1, WIDTH + 1))
