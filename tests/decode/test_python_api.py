"""The decoder in ordinary surroundings, and bad arguments."""

import copy
import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lantern_decode as ld
import lantern_kernels as lk
from support.models import drafter_for, llamagen

PROMPTS = [0, 1, 2]


@pytest.fixture(params=["static", "recall"])
def decoder(request):
    model = llamagen()
    return ld.Decoder(model, drafter_for(model), draft=request.param)


def test_threads_get_their_own_images(decoder):
    expected = [decoder.generate(PROMPTS, seed=10 * i) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda i: decoder.generate(PROMPTS, seed=10 * i), range(6))) == expected
        )


def test_streams_may_overlap_or_be_abandoned(decoder):
    expected = decoder.generate(PROMPTS * 2)
    next(decoder.stream([2] * 9, batch_size=2))
    found = []
    for result in decoder.stream(PROMPTS * 2, batch_size=2):
        assert not torch.is_inference_mode_enabled()  # the engine's modes stay inside it
        found.append(result)
        assert decoder.generate(PROMPTS[:1]) == expected[:1]
    assert sorted(found, key=lambda result: result.index) == expected


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")]
)
def test_torchs_modes_change_nothing(mode, decoder):
    expected = copy.deepcopy(decoder).generate(PROMPTS)
    with mode():
        inside = decoder.generate(PROMPTS)
        pixels = inside[0].image.tobytes()
    assert inside == expected == decoder.generate(PROMPTS)
    assert pixels == expected[0].image.tobytes()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_used_decoder_can_be_copied(duplicate, decoder):
    expected = decoder.generate(PROMPTS)
    assert duplicate(decoder).generate(PROMPTS) == expected == decoder.generate(PROMPTS)


def test_a_decoder_follows_its_model_to_another_dtype():
    model = llamagen()
    drafter = drafter_for(model)
    decoder = ld.Decoder(model, drafter, nodes=4)
    decoder.generate(PROMPTS)
    model.to(torch.bfloat16)
    with pytest.raises(ValueError, match="the drafter's .*float32"):
        decoder.generate(PROMPTS)
    drafter.to(torch.bfloat16)
    assert decoder.generate(PROMPTS) == ld.Decoder(model, drafter, nodes=4).generate(PROMPTS)


def test_numbers_may_come_from_numpy_and_torchs_default_dtype_changes_nothing():
    model = llamagen()
    expected = ld.Decoder(model, nodes=4, top_k=3, top_p=0.5).generate([0, 0], seed=3)
    torch.set_default_dtype(torch.float64)
    try:
        decoder = ld.Decoder(model, nodes=np.int64(4), top_k=np.int32(3), top_p=np.float32(0.5))
        assert decoder.generate(np.zeros(2, int), seed=3, batch_size=np.int64(2)) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_kernels_are_checked_for_each_dtype_that_a_decoder_meets(monkeypatch):
    checked = []
    monkeypatch.setattr(
        ld.decoder,
        "check_kernels",
        lambda model, proximity: checked.append((model.dtype, proximity)),
    )
    model = llamagen()
    decoder = ld.Decoder(model, rule="bounded")
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)
        decoder.generate([0])
    assert checked == [(torch.float32, True), (torch.bfloat16, True)]


def test_a_result_holds_no_model(decoder):
    (result,) = decoder.generate([1])
    saved = pickle.dumps(result)
    assert len(saved) < 2000 and pickle.loads(saved) == result
    assert pickle.loads(saved).image.tobytes() == result.image.tobytes()
    assert json.loads(json.dumps(dataclasses.asdict(result)))["tokens"] == result.tokens
    other = dataclasses.replace(copy.copy(result), tokens=[0] * 16)
    assert other.image.tobytes() != result.image.tobytes()


TABLE = torch.zeros(12, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("needs a drafter", {"draft": "static"}),
        ("needs a drafter", {"draft": "corrected"}),
        ("draft must", {"draft": "medusa"}),
        ("load_drafter", {"drafter": "path/to/drafter"}),
        ("the drafter's vocabulary", {"drafter": drafter_for(llamagen(vocabulary=5))}),
        ("use corrected", {"draft": "recall", "rule": lk.BoundedTV(TABLE, 0.1)}),
        ("11 rows", {"rule": lk.BoundedTV(TABLE[1:], 0.1)}),
        ("offset 4", {"rule": lk.BoundedTV(TABLE, 0.1, offset=4)}),
        ("not a tensor", {"rule": lk.BoundedTV(TABLE, torch.zeros(2))}),
        ("rule must", {"rule": "lenient"}),
        ("rule must", {"rule": lk.Exact}),
        ("top_p", {"top_p": 0}),
        ("top_k", {"top_k": 1.5}),
        ("temperature", {"temperature": "1"}),
        ("window", {"window": 256}),
        ("nodes", {"nodes": 0}),
        ("nodes", {"nodes": "8"}),
        ("nodes", {"nodes": 4, "draft": "none"}),
        ("is for dynamic", {"depth": 3, "draft": "jacobi"}),
    ],
)
def test_a_bad_decoder_is_refused_at_once(message, options):
    with pytest.raises((ValueError, TypeError), match=message):
        ld.Decoder(llamagen(), **options)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("label 3", lambda d: d.generate([0, 3])),
        ("class label", lambda d: d.generate(["a cat"])),
        ("a list", lambda d: d.generate(0)),
        ("a list", lambda d: d.stream(ld.Request(0))),
        ("seed", lambda d: d.generate([0, 1], seed=[1])),
        ("seed", lambda d: d.generate([0], seed=[1, 2])),
        ("seed", lambda d: d.generate([0, 1], seed=2**64 - 1)),
        ("batch_size", lambda d: d.stream([0], batch_size=0)),
        ("temperature", lambda d: ld.Request(0, temperature=-1)),
        ("flat list", lambda d: ld.Request(0, prefix=torch.zeros(1, 4).long())),
        ("flat list", lambda d: ld.Request(0, prefix=[0.5])),
        ("token 1 of prefix", lambda d: d.generate([ld.Request(0, prefix=[0, 12])])),
        ("17 tokens", lambda d: d.generate([ld.Request(0, prefix=[0] * 17)])),
        ("no negative prompt", lambda d: d.generate([ld.Request(0, negative_prompt=1)])),
    ],
)
def test_a_bad_request_is_refused_at_once(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ld.Decoder(llamagen()))


def test_a_model_without_weights_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        ld.Decoder(llamagen().to("meta")).generate([0])
