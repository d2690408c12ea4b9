"""A subclass of ImageModel from outside the package."""

import ast
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.method import DRAFTS
from support.models import drafter_for, logits_without_a_cache, small

EXAMPLE = Path(__file__).parents[2] / "python/examples/own_model.py"


@pytest.fixture(scope="module")
def mine():
    return runpy.run_path(str(EXAMPLE))["Mine"]().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def expected():
    model = ld.load_model("demo", device="cpu", dtype=torch.float32)
    return ld.Decoder(model, draft="none", temperature=0).generate([8])[0]


def test_the_example_imports_only_public_names():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if "lantern" in name} == {
        "lantern_decode",
        "lantern_kernels.nn",
    }
    assert not [
        n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_" != n.attr[1]
    ]


@pytest.mark.parametrize("draft", DRAFTS)
def test_the_example_draws_the_built_in_models_image(draft, mine, expected):
    drafter = ld.load_drafter("demo", mine)
    decoder = ld.Decoder(mine, drafter, draft=draft, temperature=0, **small(draft))
    (result,) = decoder.generate([8])
    assert result.tokens == expected.tokens
    assert result.image == expected.image
    assert (result.steps < mine.length) == (draft != "none")


def test_the_example_takes_a_relaxed_rule(mine):
    rule = lk.BoundedTV(lk.proximity_table(mine.codebook(), 64), 0.5)
    assert ld.Decoder(mine, rule=rule).generate([8])[0].relaxed > 0


class Minimal(ld.ImageModel):
    """Captions of any length, learned positions, grouped queries, an oblong grid, no pixels."""

    def __init__(self):
        super().__init__(ld.Shape(2, 4, 2, 4, 16, 16), codes=12, grid=(3, 5))
        self.tokens = nn.Embedding(128, 16)
        self.places = nn.Embedding(32, 16)
        self.qkv = nn.ModuleList(nn.Linear(16, 32) for _ in range(2))
        self.output = nn.Linear(16, 12)

    def condition(self, prompts, negatives=None):
        texts = [*prompts, *(text or "?" for text in self.negatives(prompts, negatives))]
        slots = max(map(len, texts))
        ids = torch.tensor([list(text.rjust(slots).encode()) for text in texts])
        lengths = torch.tensor([len(text) for text in texts])
        return ld.Prefix(self.tokens(ids), slots - lengths, lengths)

    def embed(self, tokens):
        return self.tokens(tokens)

    def forward(self, x, context):
        x = x + 2 * self.places(context.positions(x.shape[1]).clamp(0, 31))
        for layer, qkv in enumerate(self.qkv):
            q, k, v = qkv(x).unflatten(2, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
            x = x + context.attend(layer, q, k, v).transpose(1, 2).flatten(2)
        return x

    def head(self, states, index):
        return self.output(states)


@pytest.mark.parametrize("draft", DRAFTS)
def test_the_four_abstract_methods_are_enough(draft):
    torch.manual_seed(0)
    model = Minimal().eval().requires_grad_(False)
    prompts = ["a red fox", "snow", "a"]
    options = {"draft": draft, "temperature": 0, "cfg_scale": 2, **small(draft)}
    results = ld.Decoder(model, drafter_for(model), **options).generate(prompts, batch_size=2)
    for prompt, result in zip(prompts, results, strict=True):
        logits = logits_without_a_cache(model, [prompt], torch.tensor([result.tokens[:-1]]), 2)
        assert logits[0].argmax(-1).tolist() == result.tokens
        assert len(result.tokens) == 15 and len(set(result.tokens)) > 2
