import numpy as np
import pytest
import torch

import lantern_kernels as lk


@pytest.mark.parametrize("width", [3, 200, 20_000])
def test_against_a_loop(width, fused_or_reference, device):
    torch.manual_seed(width)
    probs, uniforms = (4 * torch.randn(2, 2, 2 * width)).softmax(-1)[..., ::2], torch.rand(2, 2, 5)
    found = lk.sample(probs.to(device), uniforms.to(device), backend=fused_or_reference)
    for at in np.ndindex(2, 2):
        left, expected = probs[at].double().numpy(), []
        for uniform in uniforms[at].tolist()[:width]:
            expected.append(int(np.searchsorted(left.cumsum(), uniform * left.sum(), "right")))
            left[expected[-1]] = 0
        assert found[at].tolist() == expected + [-1] * (5 - len(expected))


def test_only_probabilities_are_drawn(fused_or_reference, device):
    probs = torch.tensor([0, torch.nan, 1e-44, -1, 1, torch.inf, 0], device=device)
    uniforms = torch.tensor([1 - 2**-24, 0, 0.5], device=device)
    assert lk.sample(probs, uniforms, backend=fused_or_reference).tolist() == [4, 2, -1]
