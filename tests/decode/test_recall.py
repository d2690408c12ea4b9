"""Recall changes how many steps an image takes, and never the image.

test_decoder.py checks its law by enumeration, with the other drafts'.
"""

import random

import pytest
import torch

import lantern_decode as ld
from lantern_decode import demo
from lantern_decode.drafters.recall import Recall, TrainedRecall
from lantern_decode.engine.autotune import candidates
from lantern_decode.engine.runner import Runner
from support import families, noise
from support.models import drafter_for, llamagen, logits_without_a_cache

SAMPLING = {"cfg_scale": 3.0, "temperature": 0.9, "top_k": 200, "top_p": 0.95}
LABELS = [0, 3, 7, 8]


@pytest.fixture(scope="module")
def trained():
    model = ld.load_model(demo.MODEL, dtype=torch.float32, device="cpu")
    return model, ld.load_drafter(demo.DRAFTER, model)


def generate(model, network, nodes, prompts=LABELS, batch_size=4, **sampling):
    decoder = ld.Decoder(model, network, draft="recall", nodes=nodes, **(sampling or SAMPLING))
    results = decoder.generate(prompts, seed=5, batch_size=batch_size)
    rate = len(results) * model.length / sum(result.steps for result in results)
    return [result.tokens for result in results], rate


@pytest.fixture(scope="module")
def plain(trained):
    return generate(trained[0], None, 1)[0]


def test_one_node_is_plain_sampling(trained, plain):
    """Each token is the float64 loop's pick from an uncached pass over the tokens before it."""
    logits = logits_without_a_cache(trained[0], LABELS, torch.tensor(plain)[:, :-1], 3.0)
    loop = noise.NoisyOracle(**SAMPLING)
    for loop.seed, (rows, tokens) in enumerate(zip(logits.numpy(), plain, strict=True), 5):
        assert [loop.best(z, position, 1)[0][0] for position, z in enumerate(rows)] == tokens


@pytest.mark.parametrize(
    ("nodes", "network", "batch_size"),
    [(2, False, 1), (7, False, 3), (66, False, 4), (2, True, 4), (7, True, 1), (17, True, 3)],
)
def test_a_seed_gives_the_same_tokens_however_it_is_drafted(
    nodes, network, batch_size, trained, plain
):
    tokens, rate = generate(trained[0], trained[1] if network else None, nodes, LABELS, batch_size)
    assert tokens == plain and rate > 1.2


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_plain_decoding_draws_the_defaults_images_whatever_the_clock_says(dtype, clock):
    model = ld.load_model(demo.MODEL, dtype=dtype, device="cpu")
    expected = ld.Decoder(model, draft="none").generate([0, 3], batch_size=1)
    sizes = []
    for cost in (lambda n: max(1, n / 2), lambda n: max(1, n / 8)):
        ran = clock(cost)
        assert ld.Decoder(model).generate([0, 3]) == expected
        sizes.append(ran[-1])
    assert sizes == [2, 8]


def test_changing_sizes_and_ruined_memory_cost_only_steps(trained, plain, monkeypatch):
    rng = random.Random(0)
    step = Runner.step

    def erratic(self, images, _, steps=1):
        for name, held in self.batch.memory.items() if rng.random() < 0.2 else ():
            if held.is_floating_point():
                held[torch.rand(held.shape) < 0.1] = rng.choice([torch.nan, -torch.inf, 1e30])
            elif name in ("keys", "choices"):
                held.random_(-1, 64)
        step(self, images, rng.choice(candidates(self.method, self.model, images=4)))

    torch.manual_seed(0)
    monkeypatch.setattr(Runner, "step", erratic)
    assert generate(*trained, "auto")[0] == plain


@pytest.mark.parametrize(("network", "floor"), [(False, 2.6), (True, 3.2)])
def test_tokens_a_step(network, floor, trained):
    """It is 1.0 with no memory, 2.1 with no errors added back, and 3.0 with no states kept."""
    model, eagle = trained
    options = {"cfg_scale": 3.0, "top_k": 1000}
    assert generate(model, eagle if network else None, 16, range(10), 10, **options)[1] > floor


def test_the_networks_cache_holds_the_accepted_path():
    """It is what reading the finished image in one pass would give."""
    model = llamagen(vocabulary=3, grid=5)
    caches = []
    drafter = TrainedRecall(model, drafter_for(model), 9)
    observe = drafter.observe

    def watch(batch, scored):
        observe(batch, scored)
        caches.append(batch.memory["draft_cache"][0, ..., :23, :].clone())

    drafter.observe = watch
    decoder = ld.Decoder(model, draft=drafter)
    (whole,) = decoder.generate([1])
    drafted = caches[-1]
    assert any(path != list(range(len(path))) for path in whole.nodes)  # it left the spine
    decoder.generate([ld.Request(1, prefix=whole.tokens[:23])])
    torch.testing.assert_close(drafted, caches[-1], atol=1e-4, rtol=1e-4)


def test_with_no_memory_it_drafts_the_token_above(tmp_path):
    """A row ends in a forced token here, so that token is not a grid's width back."""
    options = families.save("emu3", tmp_path)[1]
    model = ld.load_model(tmp_path, dtype=torch.float32, device="cpu", **options)
    drafter = Recall(model, 2)
    drafts = []
    drafter.learn = lambda batch, scored, entries: drafts.append(int(scored.draft.tokens[0, 1]))
    first_row = [*range(1, model.row), int(model.forced[model.row - 1])]
    ld.Decoder(model, draft=drafter).generate([ld.Request("snow", prefix=first_row)])
    assert drafts[0] == first_row[1]


@pytest.mark.parametrize("family", ["janus", "emu3", "anole", "lumina"])
def test_every_family(family, tmp_path):
    options = families.save(family, tmp_path)[1]
    model = ld.load_model(tmp_path, dtype=torch.float32, device="cpu", **options)
    prompts = ["a red fox", "snow"]
    sampling = {"cfg_scale": 2.0}
    expected = generate(model, None, 1, prompts, **sampling)[0]
    forced = [] if model.forced is None else (model.forced >= 0).nonzero()[:, 0].tolist()
    for network in (None, drafter_for(model)):
        decoder = ld.Decoder(model, network, draft="recall", nodes=model.length, **sampling)
        results = decoder.generate(prompts, seed=5)
        assert [result.tokens for result in results] == expected
        # A forced token is always drafted, so the first row's does not end a step.
        ends = {int(end) - 1 for r in results for end in torch.tensor(r.accepted).cumsum(0)}
        assert not ends & set(forced[:1])
