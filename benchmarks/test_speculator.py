"""An ordinary PyTorch sampling loop, with and without `Speculator`, at CFG 3 and top-k 1000.

The demo model always runs. The model in the conformance data runs where LANTERN_CONFORMANCE is set.
"""

import os
import time
from pathlib import Path

import pytest
import torch
from scipy import stats

from lantern_decode.demo import loops
from lantern_decode.demo.gpt import GPT

CONFORMANCE = os.environ.get("LANTERN_CONFORMANCE")
SETTINGS = {"cfg_scale": 3.0, "top_k": 1000}


def load(name, device):
    if name == "demo":
        return GPT(device=device)
    saved = torch.load(Path(CONFORMANCE, "llamagen-c2i/gpt.pt"), weights_only=True)
    return GPT(saved["model"], 16, device)


def clocked(loop, model, label):
    began = time.perf_counter()
    sampled = loop(model, label, label, **SETTINGS)
    sampled.tokens.cpu()  # waits for the device
    return sampled, time.perf_counter() - began


@pytest.mark.parametrize("name", ["demo", "conformance"] if CONFORMANCE else ["demo"])
def test_an_image_of_each_class(name, device, record, threads):
    threads(1)
    model = load(name, device)
    gains, passes = [], []
    for label in range(10):
        alone = loops.speculative(model, label, label, **SETTINGS, nodes=1)
        if not label:
            loops.speculative(model, label, label, **SETTINGS)  # compiles
        _, plain_seconds = clocked(loops.ordinary, model, label)
        sampled, seconds = clocked(loops.speculative, model, label)
        assert torch.equal(sampled.tokens, alone.tokens)
        gains.append(plain_seconds / seconds)
        passes.append(sampled.steps)

    table = "Speculator at 16 nodes, around an ordinary PyTorch loop"
    column = f"{name} model, {model.length} tokens"
    record(
        table, "speed, against the loop alone", column, sum(gains) / 10, stats.sem(gains), unit="×"
    )
    tokens = 10 * model.length / sum(passes)
    error = tokens * stats.sem(passes) / (sum(passes) / 10)
    record(table, "tokens a pass", column, tokens, error, unit="×")
