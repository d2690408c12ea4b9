"""A drafter's mistakes never show in the images, only in the speed. So its states are checked."""

import pytest
import torch

import lantern_decode as ld
from lantern_decode import demo
from lantern_decode.drafters.corrected import Corrected
from lantern_decode.engine import step
from lantern_decode.models.eagle import read_sequence
from support.models import drafter_for, llamagen, logits_without_a_cache


def teacher_forced(model, network, prompt, image, drafts):
    """The guided distribution after `image` + `drafts`, with no cache and no tree.

    The network reads the model's true states along the image, and its own along the drafts.
    """
    prefix = model.condition([prompt])
    tokens = torch.tensor([image + drafts] * 2)
    states = model.states(prefix, tokens[:, : len(image) - 1])
    for count in range(len(image), tokens.shape[1] + 1):
        guess = read_sequence(network, model, prefix, tokens[:, :count], states)[:, -1:]
        states = torch.cat([states, guess], 1)
    cond, uncond = model.head(guess, None)[:, 0].double()
    return (uncond + 2 * (cond - uncond)).softmax(0)


@pytest.fixture
def tiny():
    model = llamagen(vocabulary=6, grid=3, caption=(4, 5))
    network = drafter_for(model)
    network.layers[0].qkv.weight.mul_(6)  # so that attention, and with it each position, matters
    network.layers[0].out.weight.mul_(3)
    return model, network, torch.randn(3, 5)


def drafts_of(decoder, prompt, monkeypatch):
    """For each step: the image so far, the tokens on the path to each node, and the draft."""
    seen = []
    verify = step._verify

    def watch(batch, drafter, rule, draft, *rest):
        tokens = draft.tokens[0].tolist()
        parents = draft.tree.parents.flatten().tolist()
        paths = [[]]
        for token, parent in zip(tokens[1:], parents[1:], strict=True):
            paths.append([*paths[parent], token])
        if len(tokens) > 1:
            seen.append((batch.tokens[0, : batch.count[0]].tolist(), paths, draft))
        return verify(batch, drafter, rule, draft, *rest)

    monkeypatch.setattr(step, "_verify", watch)
    decoder.generate([prompt], seed=4)
    assert len(seen) >= 2
    return seen


def test_the_static_trees_cached_states_are_teacher_forcings(tiny, monkeypatch):
    model, network, prompt = tiny
    tree = [[0], [1], [0, 0], [0, 1], [1, 0], [0, 1, 0], [1, 0, 0]]
    decoder = ld.Decoder(model, network, tree=tree, cfg_scale=2)
    for image, paths, draft in drafts_of(decoder, prompt, monkeypatch):
        for node in set(draft.tree.parents[1:].tolist()):
            if -1 not in paths[node]:  # past the image's end
                expected = teacher_forced(model, network, prompt, image, paths[node])
                torch.testing.assert_close(
                    draft.probs[0, node].double(), expected, atol=1e-5, rtol=0
                )


def test_the_dynamic_tree_is_a_plain_beam_searchs(tiny, monkeypatch):
    model, network, prompt = tiny
    decoder = ld.Decoder(model, network, draft="dynamic", nodes=15, depth=3, beam=3, cfg_scale=2)
    for image, paths, _ in drafts_of(decoder, prompt, monkeypatch):
        beam = [(1.0, [])]
        candidates = []
        for _ in range(3):
            level = []
            for chance, path in beam:
                p, top = teacher_forced(model, network, prompt, image, path).topk(3)
                level += [(chance * p[i].item(), [*path, top[i].item()]) for i in range(3)]
            beam, candidates = sorted(level, reverse=True)[:3], candidates + level
        best = [path for _, path in sorted(candidates, reverse=True)[:14]]
        inside = sorted(path for path in best if len(image) + len(path) <= model.length)
        assert sorted(path for path in paths[1:] if -1 not in path) == inside


def test_where_the_context_has_not_changed_the_correction_is_exact(tiny, monkeypatch):
    """The network's error at a node is added back in full, which gives the model's own state."""
    model, network, prompt = tiny
    drafter = Corrected(model, network, 4)
    decoder = ld.Decoder(model, draft=drafter, cfg_scale=2)
    checked = []
    observe = drafter.observe

    def stay(batch, scored):
        if not checked:
            verdict = scored.verdict
            guess = batch.memory["guess"].clone()
            packed = verdict._packed.clone()
            first = batch.memory["before"][:, :, 0].clone()
            verdict.length.zero_()  # as if the step had emitted nothing
            observe(batch, scored)
            verdict._packed.copy_(packed)
            batch.memory["guess"].copy_(guess)
            batch.memory["before"][:, :, 0] = first
            probs = drafter.propose(batch, scored.uniforms).probs
            tokens = torch.cat([batch.tokens[:, :1], scored.draft.tokens[:, 1:]], 1)
            checked.append((probs, logits_without_a_cache(model, [prompt], tokens, 2)[:, 1:]))

    monkeypatch.setattr(drafter, "observe", stay)
    decoder.generate([prompt])
    found, logits = checked[0]
    torch.testing.assert_close(found.double(), logits.softmax(2), atol=1e-5, rtol=0)


def test_the_correction_beats_jacobi_on_a_trained_model():
    model = ld.load_model(demo.MODEL, device="cpu")
    network = ld.load_drafter(demo.DRAFTER, model)

    def steps(draft):
        decoder = ld.Decoder(model, network, draft=draft, nodes=16, cfg_scale=demo.CFG_SCALE)
        return sum(result.steps for result in decoder.generate(range(10)))

    assert steps("corrected") < 0.85 * steps("jacobi")
