"""Every back end against known answers, the float64 loop and the reference."""

import json
import random
from pathlib import Path

import pytest
import torch

import lantern_kernels as lk
from support.cases import Case, random_case, results

EDGES = json.loads((Path(__file__).parent / "edges.json").read_text())


def as_tuple(expected):
    status = lk.Status[expected["status"]]
    return expected["tokens"], expected["nodes"], expected["relaxed"], status


def edge_case(edge):
    def rows(values):
        return values and torch.tensor([[[float(p) for p in row] for row in values]])

    options = dict(edge["options"])
    tokens, parents, uniforms = (torch.tensor([edge[k]]) for k in ("tokens", "parents", "uniforms"))
    case = Case(rows(edge["probs"]).log(), tokens, parents, uniforms)
    case.draft_probs = rows(options.pop("draft_probs", None))
    if "uncond_probs" in options:
        case.uncond_logits = rows(options.pop("uncond_probs")).log()
    if "rule" in options:
        case.rule, case.value = options.pop("rule"), options.pop("value")
        case.neighbors = torch.tensor(options.pop("neighbors"))
    case.settings = options
    return case


@pytest.mark.parametrize("edge", EDGES, ids=lambda edge: edge["name"])
def test_edges(edge, backend, schedule, device):
    assert results(edge_case(edge).run(backend, device)) == [as_tuple(edge["expected"])]


def test_the_oracle_knows_the_edges():
    for edge in EDGES:
        case = edge_case(edge)
        rows = [case.logits, case.uncond_logits, case.draft_probs]
        logits, uncond, draft = (None if x is None else x[0].double().numpy() for x in rows)
        tree = edge["tokens"], edge["parents"], edge["uniforms"]
        assert case.oracle(0).verify(logits, *tree, uncond, draft) == as_tuple(edge["expected"])


def compare(cases, backend, device):
    """Returns the results that were not too close to call."""
    compared, requests = [], 0
    for seed, case in cases:
        found = results(case.run(backend, device, random.Random(seed)))
        reference = results(case.run("reference"))
        for ours, plain, expected in zip(found, reference, case.expected(), strict=True):
            requests += 1
            if expected is not None:
                assert ours == plain == expected, f"seed {seed}"
                compared.append(expected)
    assert len(compared) >= 0.7 * requests
    return compared


def test_spent_is_the_float64_loops(backend, schedule, device):
    count, used = (40 if backend in ("reference", "cpu") else 10), 0
    for seed in range(1000, 1000 + count):
        case = random_case(seed, nodes=9, vocabulary=67)
        case.rule, case.value, case.offset = "bounded", 0.41, 0
        case.neighbors = (torch.arange(67)[:, None] + torch.arange(1, 41)) % 67
        found = case.run(backend, device).spent.tolist()
        for ours, clear, expected in zip(found, case.expected(), case.spent, strict=True):
            if clear:
                assert ours == pytest.approx(expected, abs=1e-4), f"seed {seed}"
                used += sum(x > 0.01 for x in expected)
    assert used > count / 2
    assert lk.verify(case.logits, case.tokens).spent is None


def test_random_requests(backend, schedule, device):
    # Triton compiles or interprets each case anew.
    count = {"triton": 20, "cuda": 300 if device.type == "cuda" else 100}.get(backend, 300)
    compared = compare(((seed, random_case(seed)) for seed in range(count)), backend, device)
    assert sum(len(tokens) > 2 for tokens, *_ in compared) > count / 10
    assert sum(relaxed > 0 for _, _, relaxed, _ in compared) > count / 20


@pytest.mark.parametrize(
    ("nodes", "vocabulary", "k"),
    [(256, 40, 8), (65, 9, 3), (6, 5000, 4096), (6, 16385, 1100), (4, 70_001, 30), (3, 524_288, 4)],
)
def test_large_sizes(nodes, vocabulary, k, backend, device):
    count = 1 if backend == "triton" and device.type == "cpu" else 5
    cases = [(seed, random_case(seed, 2, nodes, vocabulary, k)) for seed in range(50, 50 + count)]
    for _, case in cases:
        case.logits *= 2  # or, among so many tokens, most draws would be too close to call
        case.settings["temperature"] *= 0.5
    compare(cases, backend, device)
