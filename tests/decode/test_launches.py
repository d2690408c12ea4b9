"""A step of LlamaGen-XL stays within its budget of launches."""

from collections import Counter

import torch

import launches

MOST = {"plain": 340, "jacobi": 350, "static": 440, "dynamic": 460, "recall": 350}
MOST |= {"recall with a drafter": 440, "corrected": 480}


def test_each_draft():
    found = launches.count()
    assert {name: n.total() for name, n in found.items() if n.total() > MOST[name]} == {}
    layers = {
        "mm": 4 * 36,
        "linear_float32_kernel": 1,
        "add_norm_kernel": 2 * 36 + 1,
        "rotate_kernel": 36,
    }
    assert {name: found["plain"][name] for name in layers} == layers


def test_what_counts_as_a_launch():
    counts = Counter()
    x = torch.ones(4, 4, device="meta")
    with launches.Operations(counts):
        torch.empty_like(x.T[1:] + 1).topk(2)
        x.T.reshape(-1).sort()
    assert counts == {"add": 1, "topk": 2, "clone": 1, "sort": 3}
