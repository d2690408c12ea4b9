"""The tuner alone, on a made-up clock and with no model."""

import math
import types

import pytest
import torch

from lantern_decode import Method
from lantern_decode.engine.autotune import Measured, Tuner, candidates

RECALL = Method("recall")


def sizes(method=RECALL, device="cpu", images=1):
    model = types.SimpleNamespace(device=torch.device(device), length=1024)
    return candidates(method, model, images)


def tokens(method, rate=0.35):
    return 1 + (0.5 if method.drafter else rate) * min(math.log2(method.nodes), 6) ** 1.3


def tune(cost, method=RECALL, ran=None, **where):
    """A step of n nodes takes cost(method) seconds, and yields what the tuner first expects."""

    def measure(method):
        if ran is not None:
            ran.append(method.nodes)
        return Measured(cost(method), [tokens(method)])

    return Tuner(sizes(method, **where), measure)


@pytest.mark.parametrize(
    ("cost", "nodes", "most_steps"),
    [
        (lambda n: 1, 64, 26),
        (lambda n: n, 1, 4),
        (lambda n: max(1, n / 8), 8, 22),
        (lambda n: 1 + 0.6 * (n > 1), 64, 26),
    ],
)
def test_it_takes_the_fastest_size_in_a_few_steps(cost, nodes, most_steps):
    ran = []
    tuner = tune(lambda method: cost(method.nodes), ran=ran)
    choice = tuner.expect(tuner.method)
    assert choice.nodes == nodes and len(ran) <= most_steps
    assert choice.gain == pytest.approx(tokens(tuner.method) / cost(nodes))


@pytest.mark.parametrize(("gain", "drafts"), [(1.03, False), (1.08, True)])
def test_a_gain_within_the_noise_is_not_taken(gain, drafts):
    tuner = tune(lambda method: tokens(method) / gain if method.nodes > 1 else 1)
    assert (tuner.method.nodes > 1) == drafts


@pytest.mark.parametrize(("advantage", "used"), [(0.5, False), (1.1, False), (1.3, True)])
def test_a_trained_drafter_must_be_clearly_faster(advantage, used):
    def cost(method):
        without = tokens(Method(nodes=method.nodes))
        return tokens(method) / without / advantage if method.drafter else 1

    tuner = tune(cost, Method("recall", drafter="d"))
    assert tuner.expect(tuner.method).network == used == (tuner.largest.drafter is not None)


def test_it_chooses_again_when_real_images_accept_less():
    tuner = tune(lambda method: 1 + method.nodes / 8)
    first = tuner.method
    tuner.record(first, steps=1000, tokens=1010)
    assert first.nodes > 1 and tuner.method == first
    tuner.revise()
    assert tuner.method.nodes == 1


def test_a_gain_never_exceeds_the_tokens_a_step():
    tuner = tune(lambda method: 1.3 if method.nodes == 1 else 1)
    choice = tuner.expect(tuner.method)
    assert 1 < choice.gain <= choice.tokens_a_step


def test_a_machine_that_speeds_up_does_not_mislead_it():
    """The first plain steps are slow, so every size looks like a gain beside them."""
    ran = []
    assert (
        tune(lambda method: method.nodes * (3 if len(ran) <= 2 else 1), ran=ran).method.nodes == 1
    )
    assert ran[:3] == [1, 1, 2]


@pytest.mark.parametrize("images", [1, 64])
def test_a_relaxed_rule_keeps_its_drafts_where_they_lose(images):
    tuner = tune(lambda method: method.nodes**2, Method("jacobi", "bounded"), images=images)
    assert tuner.method.nodes == 2 and tuner.expect(tuner.method).gain < 1


def test_the_sizes_that_are_tried():
    assert [method.nodes for method in sizes(device="cuda")] == [1, 4, 16, 64, 128, 256]
    assert [method.nodes for method in sizes(images=8)] == [1, 2, 4, 8]
    assert tune(lambda method: 1, device="cuda").method.nodes == 256
