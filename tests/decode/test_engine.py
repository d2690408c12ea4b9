"""Requests, the scheduler and results."""

import gc
import itertools
import logging
import math
import sys
import tracemalloc
import types
import weakref

import numpy as np
import pytest
import torch

import lantern_decode as ld
from lantern_decode import demo
from lantern_decode.engine import memory
from lantern_decode.engine.runner import Runner
from lantern_decode.method import DRAFTS
from support import families
from support.models import drafter_for, llamagen, logits_without_a_cache, small

every_draft = pytest.mark.parametrize("draft", DRAFTS)


def decoder_for(model, draft, **options):
    return ld.Decoder(model, drafter_for(model), draft=draft, **small(draft), **options)


@pytest.fixture
def graph_sizes(monkeypatch):
    """A GPU's sizes, which run idle images too."""
    monkeypatch.setattr(
        Runner, "graph_size", lambda r, n: min(1 << (n - 1).bit_length(), r.batch.size)
    )


@every_draft
def test_a_request_does_not_depend_on_its_neighbors(draft, graph_sizes):
    model = llamagen(caption=(6, 5))
    a, b, c = (torch.randn(n, 5) for n in (6, 1, 3))
    settings = [{"cfg_scale": 1}, {"temperature": 0}, {"top_k": 3, "cfg_scale": 2}, {"top_p": 0.5}]
    settings += [{"temperature": 1.7}, {}]
    extras = [{}, {"prefix": [3, 1, 4]}, {"negative_prompt": c}, {}, {"prefix": [2] * 15}, {}]
    cases = list(zip([a, b, a, c, b, c], settings, extras, strict=True))
    requests = [ld.Request(p, seed=7 * i, **own, **more) for i, (p, own, more) in enumerate(cases)]
    together = decoder_for(model, draft).generate(requests, batch_size=3)
    for result, (prompt, own, more) in zip(together, cases, strict=True):
        (alone,) = decoder_for(model, draft, **own).generate(
            [ld.Request(prompt, **more)], seed=result.seed
        )
        assert (result.tokens, result.nodes) == (alone.tokens, alone.nodes)


def test_a_guided_neighbor_changes_no_bit_of_an_unguided_request():
    decoder = ld.Decoder(llamagen(), nodes=4, log_probs=True)
    (alone,) = decoder.generate([ld.Request(0, cfg_scale=1)])
    assert decoder.generate([ld.Request(0, cfg_scale=1), 1])[0].log_probs == alone.log_probs


def test_seeds():
    decoder = ld.Decoder(llamagen())
    together = decoder.generate([0, 1, 1, 2], seed=5)
    assert decoder.generate([2, 1], seed=[8, 6], batch_size=1) == [together[3], together[1]]
    assert decoder.generate(torch.tensor([0, 1]), seed=np.int64(5)) == together[:2]
    assert together[1].tokens != together[2].tokens
    first, second = (decoder.generate([0], seed=None)[0] for _ in range(2))
    assert first.seed != second.seed and decoder.generate([0], seed=first.seed) == [first]


def test_an_unsigned_seed_is_the_signed_one_with_its_bits():
    decoder = ld.Decoder(llamagen())
    unsigned = decoder.generate([ld.Request(1, seed=2**64 - 5), 1, 1], seed=2**63 - 2)
    signed = decoder.generate([1] * 3, seed=[-5, 2**63 - 1, -(2**63)])
    assert [result.tokens for result in unsigned] == [result.tokens for result in signed]
    assert [result.seed for result in unsigned] == [2**64 - 5, 2**63 - 1, 2**63]


@every_draft
def test_a_prefix_is_kept_and_continued(draft):
    model = llamagen()
    kept = [5, 0, 11, 3, 3]
    requests = [ld.Request(1, prefix=torch.tensor(kept)), ld.Request(2, prefix=[7] * 16)]
    part, whole = decoder_for(model, draft, temperature=0).generate(requests)
    best = logits_without_a_cache(model, [1], torch.tensor([part.tokens[:-1]]), 4).argmax(2)
    assert part.tokens == kept + best[0, 5:].tolist() and sum(part.accepted) == 11
    assert (whole.tokens, whole.steps, whole.image.size) == ([7] * 16, 0, (8, 8))


def test_a_negative_prompt_takes_the_null_prompts_place():
    model = llamagen(caption=(6, 5))
    (fox, snow) = torch.randn(2, 4, 5)
    decoder = ld.Decoder(model, temperature=0)
    away = ld.Request(fox, negative_prompt=snow, cfg_scale=0)
    found, expected, plain = decoder.generate([away, ld.Request(snow, cfg_scale=1), fox])
    assert found.tokens == expected.tokens != plain.tokens


@every_draft
def test_a_result_tells_what_each_step_did(draft):
    model = llamagen()
    results = decoder_for(model, draft, log_probs=True, temperature=0.7).generate([0, 2, 1])
    tokens = torch.tensor([result.tokens for result in results])
    logits = logits_without_a_cache(model, [0, 2, 1], tokens[:, :-1], 4) / 0.7
    expected = logits.log_softmax(2).gather(2, tokens[..., None])[..., 0]
    for result, log_probs in zip(results, expected.tolist(), strict=True):
        assert result.log_probs == pytest.approx(log_probs, abs=1e-4)
        assert (sum(result.accepted), len(result.accepted)) == (16, result.steps)
        assert all(path[0] == 0 and path == sorted(set(path)) for path in result.nodes)
    assert draft == "none" or max(max(result.accepted) for result in results) > 1


def test_a_stream_is_lazy_and_yields_images_as_they_finish():
    pulled = []
    decoder = decoder_for(llamagen(), "jacobi")
    stream = decoder.stream((pulled.append(i) or i % 3 for i in itertools.count()), batch_size=4)
    assert not pulled
    results = []
    for result in itertools.islice(stream, 30):
        results.append(result)
        assert len(pulled) < len(results) + 2 * 4
    order = [result.index for result in results]
    assert order != sorted(order) and len(set(order)) == 30
    assert decoder.generate([r.prompt for r in results], seed=order) == results


def test_a_fault_is_reported_and_the_others_finish():
    model = llamagen()
    ticks = []
    expected = decoder_for(model, "static").generate([0, 0, 2, 0, 2, 0])
    model.cls_embedding.embedding_table.weight[1] = torch.nan
    stream = decoder_for(model, "static").stream(
        [0, 1, 2, 9, 2, 0], batch_size=2, progress=ticks.append
    )
    results = sorted(stream, key=lambda result: result.index)
    assert "BAD_LOGITS" in results[1].error and "label 9" in results[3].error
    assert [results[i] for i in (0, 2, 4, 5)] == [expected[i] for i in (0, 2, 4, 5)]
    assert sum(ticks) == 6 * 16
    with pytest.raises(ValueError, match="has no image"):
        results[1].image  # noqa: B018


@pytest.mark.parametrize("method", ["check", "condition"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_prompt_that_the_model_cannot_read_fails_alone(method, batch_size, monkeypatch):
    model = llamagen()
    expected = ld.Decoder(model).generate([0, 0, 2, 0])
    usual = getattr(model, method)

    def picky(prompts, *rest):
        if 1 in np.atleast_1d(prompts):
            raise TypeError("no ones")
        return usual(prompts, *rest)

    monkeypatch.setattr(model, method, picky)
    ticks = []
    stream = ld.Decoder(model).stream([0, 1, 2, 0], batch_size=batch_size, progress=ticks.append)
    results = sorted(stream, key=lambda result: result.index)
    assert "TypeError: no ones" in results.pop(1).error and sum(ticks) == 4 * 16
    assert results == [expected[0], *expected[2:]]


def test_a_result_says_that_its_caption_was_cut(monkeypatch):
    model = llamagen(caption=(6, 5))
    monkeypatch.setattr(model, "truncates", lambda prompt: len(prompt) > 3)
    short = torch.randn(2, 5)
    long = torch.randn(6, 5)
    results = ld.Decoder(model).generate([short, long, ld.Request(short, negative_prompt=long)])
    assert [result.truncated for result in results] == [False, True, True]


def test_the_images_asked_for_come_before_the_inputs_own_error():
    def requests():
        yield from [torch.randn(2, 5), "a fox", torch.randn(3, 5)]
        raise KeyError("the queue broke")

    found = []
    with pytest.raises(KeyError, match="queue"):
        for result in ld.Decoder(llamagen(caption=(6, 5))).stream(requests()):
            found.append((result.index, result.error is None))
    assert sorted(found) == [(0, True), (1, False), (2, True)]


def test_a_finished_request_is_replaced_at_once():
    model = llamagen(grid=8)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    results = ld.Decoder(model, draft="jacobi", window=8).generate([0, 1] * 64)
    assert len(passes) <= 1.1 * sum(result.steps for result in results) / 8


def test_the_tail_and_a_smaller_batch_rebuild_nothing(graph_sizes):
    decoder = decoder_for(llamagen(), "jacobi")
    decoder.generate([0] * 20)
    runner = decoder._runner
    for batch_size in (3, 1, 8):
        decoder.generate([1] * 9, batch_size=batch_size)
    assert decoder._runner is runner and {size for size, _ in runner.graphs} == {1, 2, 4, 8}


@every_draft
def test_running_images_move_into_a_larger_batch(draft):
    model = llamagen()
    early = ld.Request(0, cfg_scale=1, prefix=[1] * 12)  # so that the second is still running
    requests = [early, ld.Request(0, cfg_scale=1), ld.Request(1), ld.Request(2, cfg_scale=1)]
    expected = decoder_for(model, draft).generate(requests)
    found = decoder_for(model, draft).generate(requests, batch_size=2)
    assert [(r, r.nodes) for r in found] == [(r, r.nodes) for r in expected]


def test_a_longer_prompt_gets_a_longer_cache(tmp_path):
    families.save("janus", tmp_path)
    model = ld.load_model(tmp_path, dtype=torch.float32)
    prompts = ["snow"] * 3 + ["a fox " * 80]
    expected = [
        decoder_for(model, "static").generate([p], seed=i)[0] for i, p in enumerate(prompts)
    ]
    assert decoder_for(model, "static").generate(prompts, batch_size=2) == expected


def test_memory_does_not_grow_with_the_requests():
    decoder = decoder_for(llamagen(grid=2), "jacobi")
    sizes = []
    tracemalloc.start()
    for count, _ in enumerate(decoder.stream([0] * 900, batch_size=8)):
        if count in (299, 879):
            sys._clear_type_cache()  # which keeps up to 4,096 attribute names, by their addresses
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30_000  # a kept result alone would add 300,000


@pytest.mark.parametrize(("gib", "images"), [(16, 1), (24, 4), (40, 8), (80, 8)])
def test_the_default_batch_fits_the_devices_total_memory(gib, images, monkeypatch):
    """Anole in bf16: 13 GiB of weights, and a little over 1 GiB of cache an image."""
    anole = types.SimpleNamespace(
        shape=ld.Shape(32, 32, 32, 128, 4096, 11008),
        length=1024,
        labels=0,
        vocabulary=8192,
        dtype=torch.bfloat16,
        device=torch.device("cuda"),
        parameters=lambda: [torch.empty(13 * 2**30, dtype=torch.uint8, device="meta")],
        buffers=list,
    )
    monkeypatch.setattr(memory, "total_memory", lambda device: gib * 2**30)
    assert memory.default_batch_size(anole) == images
    assert memory.default_batch_size(anole, most=64) == {40: 8, 80: 32}.get(gib, images)


def test_a_decoder_takes_the_default_batch(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda device: 2**30)
    decoder = ld.Decoder(llamagen())
    decoder.generate([0, 1, 2])
    assert decoder._runner.batch.size == 1


def test_a_decoders_cache_goes_with_it():
    decoder = ld.Decoder(llamagen())
    decoder.generate([0])
    cache = weakref.ref(decoder._runner.batch.cache)
    del decoder
    assert cache() is None


def test_auto_runs_the_size_that_calibration_finds(clock, caplog):
    ran = clock(lambda n: max(1, n / 8))
    decoder = ld.Decoder(llamagen(vocabulary=4, grid=12))
    with caplog.at_level(logging.INFO, "lantern_decode"):
        choice = decoder.calibrate([0])
    assert choice.nodes == 8 and "nodes: 8," in caplog.text
    ran.clear()
    decoder.generate([0])
    assert set(ran) == {8}


def test_auto_gives_up_drafts_that_finished_images_show_to_lose(clock):
    """With logits so far apart, the context decides each token and the shared noise none."""
    ran = clock(lambda n: 1 + 0.1 * math.log2(n) ** 1.3)
    model = llamagen(vocabulary=200, grid=8)
    model.output.weight.mul_(100)
    decoder = ld.Decoder(model)
    assert decoder.calibrate([0]).nodes > 1
    decoder.generate([0, 1, 2] * 2, batch_size=1)
    assert ran[-1] == 1


@pytest.mark.parametrize("options", [{"rule": "bounded"}, {"draft": "corrected"}, {}])
def test_where_the_size_can_show_no_clock_changes_an_image(options, clock, monkeypatch):
    monkeypatch.setattr(ld.method, "batch_shows", lambda model: True)
    model = llamagen(grid=6)
    found = []
    choices = set()
    for cost in (lambda n: 1, lambda n: n**2):
        ran = clock(cost)
        decoder = ld.Decoder(model, drafter_for(model), **options)
        choices.add(decoder.calibrate([0, 1]).nodes)
        ran.clear()
        found.append([(r, r.nodes) for r in decoder.generate([0, 1, 2], batch_size=2)])
        assert set(ran) == {16 if options else 2}
    assert found[0] == found[1] and len(choices) == 2


def test_a_cpu_keeps_memory_only_for_sizes_that_it_may_use(clock):
    ran = clock(lambda n: 1)
    model = llamagen(vocabulary=4, grid=8)
    decoder = ld.Decoder(model, drafter_for(model))
    plain = ld.Decoder(model, nodes=1)
    for images, most in [(64, 1), (8, 8), (1, 64), (8, 8)]:
        ran.clear()
        found = decoder.generate([0] * images, batch_size=64)
        assert found == plain.generate([0] * images, batch_size=64)
        batch = decoder._runner.batch
        assert max(ran) == batch.cache.shape[-2] - batch.slots == most
        assert bool(batch.memory) == (most > 1)


@pytest.mark.parametrize(("seconds", "used"), [(0, True), (2, False)])
def test_auto_runs_the_trained_drafter_only_where_it_pays(seconds, used, clock):
    clock(lambda n: 1, network=seconds)
    model = ld.load_model(demo.MODEL, device="cpu")
    assert ld.Decoder(model, ld.load_drafter(demo.DRAFTER, model)).calibrate([3]).network == used
