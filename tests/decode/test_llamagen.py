"""The models against what LlamaGen's and LANTERN's own programs compute."""

import pytest
import torch
from safetensors.torch import load_file

import lantern_decode as ld
from lantern_decode.drafters.static import DEFAULT_TREE
from lantern_decode.method import DRAFTS
from lantern_decode.models.eagle import read_sequence
from support import upstream
from support.models import logits_without_a_cache

TOLERANCE = {"small": 2e-5, "full": 1e-4}  # the full model has six times the layers


def assert_close(found, expected, source):
    torch.testing.assert_close(found.float(), expected, atol=TOLERANCE[source], rtol=0)


@pytest.fixture(scope="module", params=upstream.SOURCES)
def source(request):
    return request.param


@pytest.fixture(scope="module")
def c2i(source):
    folder = upstream.checkpoints(source) / "llamagen-c2i"
    sizes = {"grid": 16, "heads": 3} if source == "full" else {"grid": 6, "heads": 2}
    model = ld.load_model(folder / "gpt.pt", vq=folder / "vq.pt", dtype=torch.float32, **sizes)
    expected = upstream.read_expected(source, "llamagen-c2i", model.device)
    return model, ld.load_drafter(folder / "drafter", model), expected


def t2i(source, layout):
    """The model, its captions without their padding, and what it should give for them."""
    folder = upstream.checkpoints(source) / "llamagen-t2i"
    sizes = {} if layout == "hf" else {"grid": 4, "heads": 2}
    model = ld.load_model(folder / layout, dtype=torch.float32, **sizes)
    name = "llamagen-t2i/hf" if layout == "hf" else "llamagen-t2i"
    expected = upstream.read_expected(source, name, model.device)
    rows = zip(expected["captions"], expected["caption_mask"], strict=True)
    return model, [caption[mask.bool()] for caption, mask in rows], expected


def test_states_of_the_model_and_its_drafter(c2i, source):
    model, drafter, expected = c2i
    prefix = model.condition(expected["labels"].tolist()).rows(slice(2))
    tokens, hidden = expected["greedy_tokens"][:, :-1], expected["hidden"]
    assert_close(model.states(prefix, tokens), hidden, source)
    guesses = read_sequence(drafter, model, prefix, tokens, hidden[:, :-1])
    assert_close(guesses, expected["drafter_hidden"], source)


@pytest.mark.parametrize("draft", DRAFTS)
def test_greedy_tokens(draft, c2i, source):
    model, drafter, expected = c2i
    nodes = 32 if draft in ("recall", "corrected") else "auto"  # which would depend on timings
    decoder = ld.Decoder(model, drafter, draft=draft, nodes=nodes, cfg_scale=3, temperature=0)
    results = decoder.generate(expected["labels"].tolist())
    assert [result.tokens for result in results] == expected["greedy_tokens"].tolist()
    steps = [result.steps for result in results]
    if draft == "none":
        assert steps == [model.length] * 2
    elif source == "full":  # a trained model, whose tokens can be guessed
        assert max(steps) < model.length / 2


def test_the_default_tree_is_the_authors():
    parents = load_file(upstream.DATA / "steps.safetensors")["static.parents"]
    assert parents[0].tolist() == DEFAULT_TREE


@pytest.mark.parametrize("layout", ["gpt.pt", "hf"])
def test_captions_in_both_layouts(layout, source):
    model, captions, expected = t2i(source, layout)
    for scale, key in ((1, "logits"), (0, "uncond_logits")):
        found = logits_without_a_cache(model, captions, expected["greedy_tokens"][:, :-1], scale)
        assert_close(found, expected[key], source)
    results = ld.Decoder(model, temperature=0).generate(captions)
    assert [result.tokens for result in results] == expected["greedy_tokens"].tolist()


def test_a_drafter_reads_a_captions_padding():
    model, captions, expected = t2i("small", "gpt.pt")
    drafter = ld.load_drafter(upstream.checkpoints("small") / "llamagen-t2i/drafter", model)
    prefix, tokens = model.condition(captions).rows(slice(2)), expected["greedy_tokens"][:, :-1]
    states = model.states(prefix, tokens)[:, :-1]
    guesses = read_sequence(drafter, model, prefix, tokens, states)
    assert_close(guesses[:, -tokens.shape[1] :], expected["drafter_hidden"], "small")
