"""Tokens a step on trained models, at CFG 3 and top-k 1000, against the figures known for them.

Accepting too much is as much a fault as accepting too little. The demo model always runs. The
model in the conformance data runs too where LANTERN_CONFORMANCE is set, and takes minutes on a CPU.
`pytest -s` shows each figure with its standard error over the images.
"""

import functools
import os
from pathlib import Path

import pytest
import torch
from scipy import stats

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode import demo

CONFORMANCE = os.environ.get("LANTERN_CONFORMANCE")
MODELS = ["demo", "conformance"] if CONFORMANCE else ["demo"]

# draft, nodes, whether it has a network, Lantern's delta; then the figure for each model
KNOWN = {
    ("dynamic", "auto", True, None): (2.10, 2.35),
    ("dynamic", "auto", True, 0.4): (3.31, 3.72),
    ("static", "auto", True, None): (2.89, 2.93),
    ("jacobi", "auto", False, None): (2.61, 3.48),
    ("corrected", 16, True, None): (3.34, 4.18),
    ("recall", 4, False, None): (1.70, 1.78),
    ("recall", 4, True, None): (2.07, 2.14),
    ("recall", 16, False, None): (2.82, 3.34),
    ("recall", 16, True, None): (3.56, 4.28),
    ("recall", 64, False, None): (3.45, 4.94),
    ("recall", 64, True, None): (4.60, 6.53),
}


@functools.cache
def load(name):
    files = demo.MODEL, demo.VQ, demo.DRAFTER
    if name == "conformance":
        files = [Path(CONFORMANCE, "llamagen-c2i", file) for file in ("gpt.pt", "vq.pt", "drafter")]
    model = ld.load_model(files[0], vq=files[1], dtype=torch.float32)
    return model, ld.load_drafter(files[2], model)


@pytest.mark.parametrize(("draft", "nodes", "network", "delta"), KNOWN)
@pytest.mark.parametrize("name", MODELS)
def test_tokens_a_step(name, draft, nodes, network, delta, device):
    model, eagle = load(name)
    rule = delta and lk.Lantern(lk.proximity_table(model.codebook(), 1000), delta)
    options = {"draft": draft, "nodes": nodes, "rule": rule, "cfg_scale": 3, "top_k": 1000}
    decoder = ld.Decoder(model, eagle if network else None, **options)
    count = 1000 if device.type == "cuda" else 100 if name == "demo" else 40
    results = decoder.generate([i % 10 for i in range(count)], batch_size=max(5, count // 20))
    steps = stats.describe([result.steps for result in results])
    found = model.length / steps.mean
    error = found * (steps.variance / count) ** 0.5 / steps.mean
    print(
        f"\n{name}, {draft}, {nodes=}, {network=}, {delta=}: {found:.2f} ± {error:.2f} of {count}"
    )
    assert found == pytest.approx(KNOWN[draft, nodes, network, delta][MODELS.index(name)], rel=0.05)
