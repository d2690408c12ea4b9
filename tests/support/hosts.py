"""Inputs and outputs recorded inside other decoders. docs/status.md says what ran."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from scipy import stats

P = torch.tensor([0.05, 0.3, 0.1, 0.25, 0.2, 0.1])


def recorded(host):
    """{case: {name: tensor}}."""
    cases = {}
    for key, tensor in load_file(
        Path(__file__).parents[1] / f"data/hosts/{host}.safetensors"
    ).items():
        case, name = key.split(".")
        cases.setdefault(case, {})[name] = tensor
    return cases


def follows(tokens, p):
    counts = torch.as_tensor(tokens).bincount(minlength=len(p))
    p = p.double()
    assert not counts[p == 0].any()
    return stats.chisquare(counts[p > 0], p[p > 0] / p.sum() * len(tokens)).pvalue > 1e-3
