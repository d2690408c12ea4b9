"""Every draft draws the model's own images."""

import copy
import functools
import itertools
import json
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch.fx.experimental.proxy_tensor import make_fx

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode import demo
from lantern_decode.method import DRAFTS
from lantern_kernels.dispatch import backends
from support.models import drafter_for, llamagen, logits_without_a_cache, small, step_without_a_host

RELEASED = json.loads((Path(__file__).parents[1] / "data/released_tokens.json").read_text())

every_draft = pytest.mark.parametrize("draft", DRAFTS)


def tokens_of(results):
    return [result.tokens for result in results]


@every_draft
@pytest.mark.parametrize("cfg_scale", [1, 3])
@pytest.mark.parametrize("captioned", [False, True])
def test_greedy_tokens_are_the_argmax_of_an_uncached_pass(draft, cfg_scale, captioned, device):
    model = (llamagen(caption=(6, 5), grid=5) if captioned else llamagen(grid=5)).to(device)
    prompts = [torch.randn(n, 5) for n in (6, 1, 3)] if captioned else [2, 0, 1]
    options = {"nodes": 16} if draft in ("recall", "corrected") else {}
    options |= {"draft": draft, "cfg_scale": cfg_scale, "temperature": 0}
    decoder = ld.Decoder(model, drafter_for(model), **options)
    tokens = torch.tensor(tokens_of(decoder.generate(prompts, batch_size=2)), device=device)
    assert torch.equal(
        logits_without_a_cache(model, prompts, tokens[:, :-1], cfg_scale).argmax(2), tokens
    )


def p_value(draft, rule=None):
    """Of whole sampled images, against their enumerated distribution: 2 tokens in 3 x 3 has 512."""
    model = llamagen(vocabulary=2, grid=3)
    model.output.weight.mul_(0.7)
    for layer in model.layers:  # so that a token depends on more than the last one
        layer.qkv.weight.mul_(4)
    images = torch.tensor(list(itertools.product(range(2), repeat=9)))
    logits = logits_without_a_cache(model, [1] * 512, images[:, :-1], 2) / 0.9
    distribution = logits.softmax(2).gather(2, images[..., None]).prod(1)[:, 0]
    options = {"draft": draft, "rule": rule, "cfg_scale": 2, "temperature": 0.9} | small(draft)
    if draft == "corrected":
        options["nodes"] = 8  # so that it sweeps twice
    count = 4000
    results = ld.Decoder(model, drafter_for(model), **options).generate(
        [1] * count, batch_size=1000
    )
    counts = (torch.tensor(tokens_of(results)) @ 2 ** torch.arange(8, -1, -1)).bincount(
        minlength=512
    )
    rare = distribution * count < 5
    found, expected = (
        torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, distribution * count)
    )
    return stats.chisquare(found, expected).pvalue


@every_draft
def test_sampled_images_follow_the_models_distribution(draft):
    assert p_value(draft) > 1e-3


def test_that_check_catches_a_relaxed_rule():
    assert p_value("jacobi", lk.BoundedTV(torch.tensor([[1], [0]]), 0.9)) < 1e-6


@pytest.mark.parametrize("draft", ["static", "jacobi", "corrected"])
def test_that_check_catches_a_uniform_used_twice(draft, monkeypatch):
    fresh = lk.uniforms
    monkeypatch.setattr(lk, "uniforms", lambda s, c, n: fresh(s, c, 2).repeat(1, n)[:, :n])
    assert p_value(draft) < 1e-6


@pytest.fixture(scope="module")
def trained():
    model = ld.load_model(demo.MODEL, vq=demo.VQ, device="cpu", dtype=torch.float32)
    return model, ld.load_drafter(demo.DRAFTER, model), lk.proximity_table(model.codebook(), 64)


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: f"{case['draft']}-{case['rule']}")
def test_a_named_draft_keeps_the_first_releases_tokens(case, trained):
    model, drafter, neighbors = trained
    rule = lk.BoundedTV(neighbors, 0.4) if case["rule"] == "bounded" else None
    # That release's plain decoding did not share its noise, and nor does jacobi at one node.
    draft = {"draft": "jacobi", "nodes": 1} if case["draft"] == "none" else {"draft": case["draft"]}
    decoder = ld.Decoder(model, drafter, rule=rule, **draft, **case["options"])
    results = decoder.generate([3, 8], seed=11)
    expected = list(zip(case["tokens"], case["steps"], strict=True))
    if (case["draft"], case["options"].get("top_k")) == ("jacobi", 100):
        # Near this image's end, a row's 100th and 101st logits are 1e-6 apart, so the order of the
        # products' sums decides which one top-k keeps.
        assert results.pop(0).tokens[:56] == expected.pop(0)[0][:56]
    assert [(result.tokens, result.steps) for result in results] == expected


@pytest.mark.filterwarnings("ignore:the .* draft samples its drafts")
@pytest.mark.parametrize("draft", ["dynamic", "static", "jacobi", "corrected"])
@pytest.mark.parametrize(
    ("rule", "value"), [(lk.Lantern, 0.5), (lk.LanternPP, 5), (lk.BoundedTV, 0.5)]
)
def test_every_rule_with_every_draft(draft, rule, value, device):
    model = llamagen(vocabulary=40).to(device)
    relaxed = rule(lk.proximity_table(model.codebook(), 20), value)
    exact, pooled = (
        ld.Decoder(model, drafter_for(model), draft=draft, rule=r, **small(draft)).generate(
            [0, 1] * 4
        )
        for r in (None, relaxed)
    )
    assert sum(r.relaxed for r in exact) == 0 < sum(r.relaxed for r in pooled)
    assert sum(r.steps for r in pooled) < sum(r.steps for r in exact)
    assert pooled[0].image.size == (8, 8)


@pytest.mark.parametrize("draft", ["dynamic", "static", "recall", "corrected"])  # and so jacobi
def test_a_step_traced_once_decodes_every_image(draft, monkeypatch):
    """A trace refuses host reads and freezes Python state, as a CUDA graph does."""
    model = llamagen(grid=3)
    options = {"draft": draft} | small(draft)
    expected = ld.Decoder(model, drafter_for(model), **options).generate([0, 2], batch_size=1)

    def capture(step, device, share):
        graphs = []
        return lambda: graphs[0]() if graphs else graphs.append(make_fx(lambda: step())())

    monkeypatch.setattr(lk, "capture", capture)
    assert (
        ld.Decoder(model, drafter_for(model), **options).generate([0, 2], batch_size=1) == expected
    )


@every_draft
def test_overflowing_weights_raise(draft):
    model = llamagen()
    model.tok_embeddings.weight.fill_(torch.nan)
    with pytest.raises(ValueError, match="BAD_LOGITS"):
        ld.Decoder(model, drafter_for(model), draft=draft, **small(draft)).generate([0])


@every_draft
def test_a_step_never_touches_the_host(draft):
    assert step_without_a_host(llamagen(), draft) == {"meta"}


@pytest.mark.parametrize("draft", list(DRAFTS)[1:])
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_gpus_kernels_draw_the_references_image(draft, backend, device, monkeypatch):
    model = llamagen(grid=2).to(device)
    rule = None if draft == "recall" else lk.BoundedTV(lk.proximity_table(model.codebook(), 5), 0.3)
    decoder = ld.Decoder(model, drafter_for(model), draft=draft, rule=rule, **small(draft))

    def as_on_a_gpu(operation, _, where):
        fused = [x for x in backends.serving(operation) if x != "cpu"]
        return fused[0] if fused and where.type == device.type else "reference"

    found = []
    for choose in (lambda *_: "reference", as_on_a_gpu):
        monkeypatch.setattr(backends, "choose", functools.cache(choose))
        (result,) = copy.copy(decoder).generate([1])  # a copy records its own graphs
        found.append((result, result.nodes))
    assert found[0] == found[1]
