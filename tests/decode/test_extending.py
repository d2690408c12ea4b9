"""A user's own drafter and own rule."""

import runpy
from pathlib import Path

import pytest
import torch

import lantern_decode as ld
import lantern_kernels as lk
from support.models import drafter_for, llamagen, small

EXAMPLES = Path(__file__).parents[2] / "python/examples"


@pytest.mark.parametrize("name", ["own_drafter.py", "own_rule.py"])
def test_the_examples_run_and_save_steps(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    rates = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()]
    assert len(rates) == 2 and min(rates) > 1.05
    assert len((EXAMPLES / name).read_text().splitlines()) < 50


def exact(p, q, token):
    at = torch.arange(len(p)), token
    return p[at] / q[at], (p - q).clamp(min=0)


@pytest.mark.parametrize("draft", ["dynamic", "static", "jacobi", "corrected"])
def test_the_exact_rule_written_by_hand_gives_the_kernels_images(draft):
    model = llamagen()
    requests = [0, ld.Request(1, temperature=0), ld.Request(2, top_k=2, cfg_scale=1.5)]
    ours, theirs = (
        ld.Decoder(model, drafter_for(model), draft=draft, rule=rule, **small(draft)).generate(
            requests
        )
        for rule in (exact, None)
    )
    assert [(r, r.nodes) for r in ours] == [(r, r.nodes) for r in theirs]


def test_a_rule_that_names_depth_gets_its_drafts_depth():
    def two_levels(p, q, token, *, depth):
        return torch.full(token.shape, float(depth <= 2)), p

    (result,) = ld.Decoder(llamagen(), draft="jacobi", window=6, rule=two_levels).generate([0])
    assert result.accepted == [1] + [3] * 5


@pytest.mark.parametrize(("rule", "graphs"), [(exact, 0), (None, 1)])
def test_a_step_under_ones_own_rule_is_never_captured(rule, graphs, monkeypatch):
    """The rule's walk reads the host, so a graph would replay its first step's decisions."""
    captured = []
    monkeypatch.setattr(lk, "capture", lambda step, *_, **__: captured.append(step) or step)
    ld.Decoder(llamagen(), draft="jacobi", rule=rule).generate([0])
    assert len(captured) == graphs


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, -1e4])
def test_no_rule_gets_past_a_mask(mask, monkeypatch):
    model = llamagen()
    head = model.head
    monkeypatch.setattr(
        model, "head", lambda *args: head(*args).index_fill(2, torch.tensor([3]), mask)
    )

    class Threes(ld.Drafter):
        nodes = 3

        def propose(self, batch, uniforms):
            return ld.Draft(torch.tensor([[0, 3, 4]]).expand(batch.size, 3), lk.Tree([-1, 0, 0]))

    def anything(p, q, token):
        return torch.ones(len(p)), torch.ones_like(p)

    (result,) = ld.Decoder(model, draft=Threes(), rule=anything).generate([0])
    assert result.tokens[1::2] == [4] * 8 and 3 not in result.tokens and result.relaxed > 0


@pytest.mark.parametrize(
    "rule", [lambda p, q, x: p[:, 0], lambda p, q, x: (p[:, 0] * torch.nan, p)]
)
def test_a_broken_rule_is_named(rule):
    with pytest.raises(ValueError, match="^rule "):
        ld.Decoder(llamagen(), draft="jacobi", rule=rule).generate([0])


class Counting(ld.Drafter):
    """Drafts the token `offset` + its own number of steps, and leaves the root wrong."""

    nodes = 2
    offset = 0

    def allocate(self, batch):
        return {"steps": torch.zeros_like(batch.last)}

    def propose(self, batch, uniforms):
        return ld.Draft(batch.memory["steps"].repeat(1, 2) % 12 + self.offset, lk.Tree.chain(2))

    def observe(self, batch, scored):
        batch.memory["steps"] += 1


def test_a_drafters_memory_follows_its_image_and_cannot_change_the_distribution():
    model = llamagen()
    prompts = [0, 1, 2, 0, 1]
    decoder = ld.Decoder(model, draft=Counting())
    assert decoder.generate(prompts, batch_size=3) == decoder.generate(prompts, batch_size=1)
    greedy = (ld.Decoder(model, draft=draft, temperature=0) for draft in (Counting(), "none"))
    assert next(greedy).generate(prompts) == next(greedy).generate(prompts)


def test_a_broken_drafter_is_named():
    drafter = Counting()
    drafter.offset = 12
    with pytest.raises(ValueError, match="outside the vocabulary"):
        ld.Decoder(llamagen(), draft=drafter).generate([0])
    drafter.nodes = 3
    with pytest.raises(ValueError, match="a draft's tree"):
        ld.Decoder(llamagen(), draft=drafter).generate([0])


def test_memory_that_would_not_follow_its_image_is_refused():
    drafter = Counting()
    drafter.observe = lambda batch, _: batch.memory.__setitem__("steps", batch.memory["steps"] + 1)
    with pytest.raises(TypeError, match="in place"):
        ld.Decoder(llamagen(), draft=drafter).generate([0])
