import functools
import itertools
import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from torch.fx.experimental.proxy_tensor import make_fx

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.drafters import NAMES
from support.models import drafter_for, llamagen, logits_without_a_cache, step_without_a_host

every_draft = pytest.mark.parametrize("draft", NAMES)


def tokens_of(results):
    return [result.tokens for result in results]


@every_draft
@pytest.mark.parametrize("cfg_scale", [1, 3])
@pytest.mark.parametrize("captioned", [False, True])
def test_greedy_tokens_are_the_argmax_of_an_uncached_pass(draft, cfg_scale, captioned, device):
    model = (llamagen(caption=(6, 5), grid=5) if captioned else llamagen(grid=5)).to(device)
    prompts = [torch.randn(n, 5) for n in (6, 1, 3)] if captioned else [2, 0, 1]
    decoder = ld.Decoder(model, drafter_for(model), draft=draft, cfg_scale=cfg_scale, temperature=0)
    tokens = torch.tensor(tokens_of(decoder.generate(prompts, batch_size=2)), device=device)
    assert torch.equal(
        logits_without_a_cache(model, prompts, tokens[:, :-1], cfg_scale).argmax(2), tokens
    )


def p_value(draft, rule=None):
    """Of whole sampled images, against their enumerated law: 2 tokens in 3 x 3 has 512."""
    model = llamagen(vocabulary=2, grid=3)
    model.output.weight.mul_(0.7)
    for layer in model.layers:  # so that a token depends on more than the last one
        layer.qkv.weight.mul_(4)
    images = torch.tensor(list(itertools.product(range(2), repeat=9)))
    logits = logits_without_a_cache(model, [1] * 512, images[:, :-1], 2) / 0.9
    law = logits.softmax(2).gather(2, images[..., None]).prod(1)[:, 0]
    options = {"draft": draft, "rule": rule, "cfg_scale": 2, "temperature": 0.9, "window": 4}
    tree = [[0], [1], [0, 0], [1, 0], [0, 0, 0]] if draft == "static" else None
    count = 1000 if draft == "dynamic" else 6000
    results = ld.Decoder(model, drafter_for(model), tree=tree, **options).generate(
        [1] * count, batch_size=1000
    )
    counts = (torch.tensor(tokens_of(results)) @ 2 ** torch.arange(8, -1, -1)).bincount(
        minlength=512
    )
    rare = law * count < 5
    found, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, law * count))
    return stats.chisquare(found, expected).pvalue


@every_draft
def test_sampled_images_follow_the_models_law(draft):
    assert p_value(draft) > 1e-3


def test_that_check_catches_a_relaxed_rule():
    assert p_value("jacobi", lk.Lantern(torch.tensor([[1], [0]]), 0.7)) < 1e-6


@pytest.mark.parametrize("draft", ["static", "jacobi"])
def test_that_check_catches_a_uniform_used_twice(draft, monkeypatch):
    fresh = lk.uniforms
    monkeypatch.setattr(lk, "uniforms", lambda s, c, n: fresh(s, c, 2).repeat(1, n)[:, :n])
    assert p_value(draft) < 1e-6


@every_draft
def test_an_image_depends_on_its_seed_and_not_on_its_batch(draft):
    model = llamagen()
    decoder = ld.Decoder(model, drafter_for(model), draft=draft)
    together = decoder.generate([0, 1, 1, 2], seed=5)
    assert decoder.generate([2, 1], seed=[8, 6], batch_size=1) == [together[3], together[1]]
    assert decoder.generate(torch.tensor([0, 1]), seed=np.int64(5)) == together[:2]
    assert together[1].tokens != together[2].tokens


@pytest.mark.parametrize("draft", NAMES[1:])
@pytest.mark.parametrize(
    ("rule", "value"), [(lk.Lantern, 0.5), (lk.LanternPP, 5), (lk.BoundedTV, 0.5)]
)
def test_every_rule_with_every_draft(draft, rule, value, device):
    model = llamagen(vocabulary=40).to(device)
    relaxed = rule(lk.proximity_table(model.codebook(), 20), value)
    exact, pooled = (
        ld.Decoder(model, drafter_for(model), draft=draft, rule=r).generate([0, 1] * 4)
        for r in (None, relaxed)
    )
    assert sum(r.relaxed for r in exact) == 0 < sum(r.relaxed for r in pooled)
    assert sum(r.steps for r in pooled) < sum(r.steps for r in exact)
    assert pooled[0].image.size == (8, 8)


@every_draft
def test_a_step_traced_once_decodes_every_image(draft, monkeypatch):
    """A trace refuses host reads and freezes Python state, as a CUDA graph does."""
    model = llamagen(grid=3)
    options = {
        "draft": draft,
        "window": 3,
        "tree": [[0], [1], [0, 0]] if draft == "static" else None,
    }
    monkeypatch.setattr("lantern_decode.drafters.dynamic.BEAM", 2)
    expected = ld.Decoder(model, drafter_for(model), **options).generate([0, 2], batch_size=1)

    def capture(step, device):
        graphs = []
        return lambda: graphs[0]() if graphs else graphs.append(make_fx(lambda: step())())

    monkeypatch.setattr(lk, "capture", capture)
    assert (
        ld.Decoder(model, drafter_for(model), **options).generate([0, 2], batch_size=1) == expected
    )


def test_a_decoders_cache_goes_with_it():
    decoder = ld.Decoder(llamagen())
    decoder.generate([0])
    cache = weakref.ref(decoder._loop.cache)
    del decoder
    assert cache() is None


def test_defaults():
    model = llamagen()
    drafter, lantern = drafter_for(model), lk.Lantern(lk.proximity_table(model.codebook(), 2), 0.1)
    decoders = (
        ld.Decoder(model),
        ld.Decoder(model, drafter),
        ld.Decoder(model, drafter, rule=lantern),
    )
    assert [decoder.draft for decoder in decoders] == ["jacobi", "static", "dynamic"]


@every_draft
def test_overflowing_weights_raise(draft):
    model = llamagen()
    model.tok_embeddings.weight.fill_(torch.nan)
    with pytest.raises(ValueError, match="BAD_LOGITS"):
        ld.Decoder(model, drafter_for(model), draft=draft).generate([0])


@pytest.mark.parametrize(
    ("message", "options", "prompts"),
    [
        ("needs a drafter", {"draft": "static"}, [0]),
        ("draft must", {"draft": "medusa"}, [0]),
        ("top_p", {"top_p": 0}, [0]),
        ("window", {"window": 256}, [0]),
        ("label 3", {}, [0, 3]),
        ("class label", {}, ["a cat"]),
        ("a list", {}, 0),
    ],
)
def test_bad_arguments(message, options, prompts):
    with pytest.raises((ValueError, TypeError), match=message):
        ld.Decoder(llamagen(), **options).generate(prompts)


@every_draft
def test_a_step_never_touches_the_host(draft):
    assert step_without_a_host(llamagen(), draft) == {"meta"}


@every_draft
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_the_fused_kernels_draw_the_references_image(draft, backend, device, monkeypatch):
    model = llamagen(grid=3).to(device)
    rule = lk.BoundedTV(lk.proximity_table(model.codebook(), 5), 0.3)
    found = []
    for choose in (
        lambda *_: "reference",
        lambda op, *_: [*lk.backends.serving(op), "reference"][0],
    ):
        monkeypatch.setattr(lk.backends, "choose", functools.cache(choose))
        found.append(ld.Decoder(model, drafter_for(model), draft=draft, rule=rule).generate([1]))
    assert found[0] == found[1]


def test_the_functions_that_a_gpu_compiles_trace_whole(monkeypatch):
    model = llamagen(grid=3)
    expected = ld.Decoder(model, drafter_for(model)).generate([0, 1, 2], batch_size=2)
    monkeypatch.setattr("lantern_decode.models.layers._worth_compiling", lambda x: True)
    with torch.compiler.set_stance(force_backend="eager"):
        torch._dynamo.utils.counters.clear()
        assert ld.Decoder(model, drafter_for(model)).generate([0, 1, 2], batch_size=2) == expected
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] >= 4 and not counters["graph_break"]
