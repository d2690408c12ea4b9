"""Tokens a step on the trained model in the conformance data, against the figures known for it.

Accepting too much is as much a fault as accepting too little. This takes minutes on a CPU, and
runs only where LANTERN_CONFORMANCE is set.
"""

import os
from pathlib import Path

import pytest
import torch

import lantern_decode as ld
import lantern_kernels as lk


@pytest.mark.parametrize(
    ("draft", "delta", "known"),
    [
        ("dynamic", None, 2.35),
        ("dynamic", 0.4, 3.72),
        ("static", None, 2.93),
        ("jacobi", None, 3.48),
    ],
)
def test_tokens_a_step(draft, delta, known, device):
    if not os.environ.get("LANTERN_CONFORMANCE"):
        pytest.skip("set LANTERN_CONFORMANCE to the folder of conformance data")
    folder = Path(os.environ["LANTERN_CONFORMANCE"]) / "llamagen-c2i"
    model = ld.load_model(folder / "gpt.pt", vq=folder / "vq.pt", dtype=torch.float32)
    rule = delta and lk.Lantern(lk.proximity_table(model.codebook(), 1000), delta)
    drafter = ld.load_drafter(folder / "drafter", model)
    decoder = ld.Decoder(model, drafter, draft=draft, rule=rule, cfg_scale=3, top_k=1000)
    count, batch_size = (1000, 50) if device.type == "cuda" else (40, 4)
    results = decoder.generate([i % 10 for i in range(count)], batch_size=batch_size)
    found = count * model.length / sum(result.steps for result in results)
    print(f"{draft}, delta {delta}: {found:.3f} tokens a step over {count} images")
    assert found == pytest.approx(known, rel=0.05)
