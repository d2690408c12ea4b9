"""The models against what LlamaGen's and LANTERN's own programs compute."""

import pytest
import torch
from safetensors.torch import load_file

import lantern_decode as ld
from lantern_decode.drafters import NAMES
from lantern_decode.drafters.static import DEFAULT_TREE
from lantern_decode.models.base import causal
from lantern_decode.models.eagle import read_sequence
from support.models import logits_without_a_cache


@pytest.fixture(scope="module")
def c2i(conformance):
    folder = conformance / "llamagen-c2i"
    model = ld.load_model(folder / "gpt.pt", vq=folder / "vq.pt", dtype=torch.float32)
    expected = load_file(folder / "expected.safetensors", device=str(model.device))
    return model, ld.load_drafter(folder / "drafter", model), expected


def test_states_of_the_model_and_its_drafter(c2i):
    model, drafter, expected = c2i
    prefix = model.condition(expected["labels"].tolist()).rows(slice(2))
    tokens, hidden = expected["greedy_tokens"][:, :-1], expected["hidden"]
    torch.testing.assert_close(model.states(prefix, tokens), hidden, atol=1e-4, rtol=0)
    guesses = read_sequence(drafter, model, prefix, tokens, hidden[:, :-1], causal(prefix.start))
    torch.testing.assert_close(guesses, expected["drafter_hidden"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("draft", NAMES)
def test_greedy_tokens(draft, c2i):
    model, drafter, expected = c2i
    decoder = ld.Decoder(model, drafter, draft=draft, cfg_scale=3, temperature=0)
    results = decoder.generate(expected["labels"].tolist())
    assert [result.tokens for result in results] == expected["greedy_tokens"].tolist()
    assert all(result.steps == 256 if draft == "none" else result.steps < 128 for result in results)


def test_the_default_tree_is_the_authors(conformance):
    parents = load_file(conformance / "steps.safetensors")["static.parents"]
    assert parents[0].tolist() == DEFAULT_TREE


@pytest.mark.parametrize(("name", "sizes"), [("gpt.pt", {"grid": 4, "heads": 2}), ("hf", {})])
def test_captions_in_both_layouts(name, sizes, conformance):
    model = ld.load_model(conformance / "llamagen-t2i" / name, dtype=torch.float32, **sizes)
    expected = load_file(
        conformance / "llamagen-t2i/expected.safetensors", device=str(model.device)
    )
    captions = [
        c[m.bool()] for c, m in zip(expected["captions"], expected["caption_mask"], strict=True)
    ]
    for scale, key in ((1, "logits"), (0, "uncond_logits")):
        found = logits_without_a_cache(model, captions, expected["greedy_tokens"][:, :-1], scale)
        torch.testing.assert_close(found.float(), expected[key], atol=1e-4, rtol=0)
    results = ld.Decoder(model, temperature=0).generate(captions)
    assert [result.tokens for result in results] == expected["greedy_tokens"].tolist()
