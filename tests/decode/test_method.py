"""One record decides the draft, the rule and the size."""

import json
import types

import pytest
import torch

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode import Method
from lantern_decode.errors import Refusal
from lantern_decode.method import DRAFTS, Own, grid
from support.models import drafter_for, llamagen


def outline(device="cuda", dtype=torch.bfloat16, width=1280, codes=16384):
    """What a method reads of a model."""
    return types.SimpleNamespace(
        device=torch.device(device),
        dtype=dtype,
        shape=types.SimpleNamespace(width=width),
        codes=codes,
        length=256,
        batch_invariant=device == "cpu",
    )


@pytest.mark.parametrize(
    ("settings", "draft", "nodes"),
    [
        ({}, "recall", None),
        ({"drafter": "d"}, "recall", None),
        ({"rule": "bounded"}, "jacobi", 33),
        ({"rule": "bounded", "draft": "jacobi"}, "jacobi", 33),
        ({"rule": lambda p, q, token: None}, "jacobi", 33),
        ({"rule": "lantern++", "drafter": "d"}, "corrected", 16),
        ({"rule": "lantern", "drafter": "d"}, "dynamic", 59),
        ({"rule": "lantern", "draft": "jacobi"}, "jacobi", 33),
        ({"window": 4}, "jacobi", 5),
        ({"tree": [[0]], "drafter": "d"}, "static", None),
        ({"beam": 3, "drafter": "d"}, "dynamic", 59),
        ({"draft": "static", "nodes": 1}, "none", None),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 64])
def test_the_default_draft_and_size(settings, draft, nodes, batch_size):
    method = Method(**settings).resolved(outline("cpu", torch.float32), batch_size)
    assert (method.draft, method.nodes) == (draft, nodes)
    assert method.checked() == method


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (outline(), [64, 64, 32, 4, 1]),
        (outline(width=4096), [64, 32, 16, 2, 1]),
        (outline(dtype=torch.float32), [64, 16, 8, 1, 1]),
    ],
)
def test_on_a_gpu_recalls_size_follows_from_the_model_and_the_batch(model, sizes):
    assert [Method().resolved(model, images).nodes for images in (1, 3, 8, 64, 999)] == sizes


def test_a_run_records_what_can_show_in_its_images():
    cpu = outline("cpu", torch.float32)
    gpu = outline()

    def recorded(model, **settings):
        return Method(**settings).resolved(model, 8).recorded(model)

    assert recorded(cpu, nodes=4, drafter="d") == recorded(cpu, draft="none") == Method("recall")
    assert recorded(gpu, drafter="d") == Method("recall", nodes=32, drafter="d")
    assert recorded(gpu, draft="none") == recorded(gpu, nodes=1, drafter="d")
    assert recorded(cpu, rule="bounded").stored()["window"] == 32


@pytest.mark.parametrize(
    ("rule", "codes", "k"),
    [("bounded", 16384, 1000), ("bounded", 1024, 128), ("lantern++", 1024, 10), ("bounded", 5, 1)],
)
def test_the_default_k_is_at_most_an_eighth_of_the_codebook(rule, codes, k):
    assert Method(rule=rule).resolved(outline(codes=codes), 1).k == k


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("--drafter.*--rule bounded", {"rule": "lantern"}),
        ("window.*jacobi", {"draft": "recall", "window": 9}),
        ("window.*jacobi", {"drafter": "d", "window": 9}),
        ("beam.*dynamic", {"draft": "recall", "beam": 3}),
        ("nodes.*the draft is static", {"draft": "static", "drafter": "d", "nodes": 4}),
        ("delta.*the rule is exact", {"delta": 0.3}),
        ("ratio.*the rule is bounded", {"rule": "bounded", "ratio": 2}),
        ("one of them", {"draft": "jacobi", "window": 3, "nodes": 4}),
        ("no drafts", {"rule": "bounded", "nodes": 1}),
        ("for the exact rule", {"rule": "bounded", "draft": "none"}),
        ("needs a drafter", {"tree": [[0]]}),
        ("times beam", {"drafter": "d", "depth": 30, "beam": 30}),
        ("delta must", {"rule": "bounded", "delta": float("nan")}),
        ("ratio must", {"rule": "lantern++", "ratio": 0.5}),
        ("k must", {"rule": "bounded", "k": 5000}),
        ("gap", {"tree": [[1]]}),
        ("1,000,000", {"tree": [[0]] * 10**6}),
    ],
)
def test_refusals_need_no_model(message, settings):
    with pytest.raises(Refusal, match=message):
        Method(**settings).checked()


def test_every_row_of_a_sweep_survives_being_stored():
    rules = ["exact", "lantern++", "bounded", Own("lenient@0123", max)]
    rows, _ = grid(drafter="d", draft=[*DRAFTS, Own("Mine@4567")], rule=rules, tree=[None, [[0]]])
    assert len(rows) == 2 + 6 * 5  # plain, recall, and six drafts or trees under five rules
    for row in rows:
        method = row.resolved(outline("cpu", torch.float32), 8)
        assert Method.from_stored(json.loads(json.dumps(method.stored()))) == method


def test_no_row_of_a_sweep_is_plain_decoding_under_another_name():
    rows, unread = grid(drafter="d", draft=["corrected"], nodes=[1, "auto"], beam=[3])
    resolved = [row.resolved(outline("cpu", torch.float32), 64) for row in rows]
    assert resolved[0] == Method("none") and {row.nodes for row in resolved[1:]} == {16}
    assert unread == ["beam"]
    with pytest.raises(Refusal, match="for the exact rule"):
        grid(draft=["recall"], rule=["bounded"])


def test_a_run_that_has_begun_keeps_its_draft_size_and_k():
    stored = Method("jacobi", "lantern", nodes=4, k=1000, delta=0.1)
    assert Method(rule="lantern").resuming(stored) == stored
    assert Method(rule="lantern", beam=3).resuming(stored) == stored
    for other in ({"nodes": 8}, {"k": 5}, {"delta": 0.4}):
        assert Method(rule="lantern", **other).resuming(stored) != stored
    plain = Method("jacobi", nodes=1)
    assert Method("none").resuming(plain) == Method().resuming(plain) == plain
    assert Method(rule="bounded").resuming(Method("recall")).draft == "jacobi"


def test_a_decoder_takes_a_method_or_its_keywords():
    model = llamagen(vocabulary=40)
    rule = lk.LanternPP(lk.proximity_table(model.codebook(), 5), 4)
    expected = ld.Decoder(model, drafter_for(model), draft="corrected", nodes=16, rule=rule)
    decoder = ld.Decoder(model, drafter_for(model), method=Method(rule="lantern++", ratio=4))
    results = decoder.generate([0, 1, 2])
    assert results == expected.generate([0, 1, 2]) and any(result.relaxed for result in results)
    with pytest.raises(TypeError, match="not both"):
        ld.Decoder(model, method=Method(), nodes=4)
    with pytest.raises(ValueError, match="that drafter"):
        ld.Decoder(model, method=Method(drafter="d"))
    with pytest.raises(ValueError, match="40 codes"):
        ld.Decoder(model, method=Method(rule="bounded", k=40))


def test_a_named_draft_runs_under_any_rule_with_a_warning():
    with pytest.warns(UserWarning, match="distorts"):
        ld.Decoder(llamagen(), draft="jacobi", rule="lantern")
    with pytest.warns(UserWarning, match="no effect"):
        ld.Decoder(llamagen(), draft="jacobi", rule="bounded", nodes=1)
