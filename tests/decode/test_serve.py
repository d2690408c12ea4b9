"""Requests that arrive while others run."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch

import lantern_decode as ld
from support.models import drafter_for, llamagen, small

PATIENCE = 60  # seconds, after which a test has hung


class Gate:
    """Counts a model's passes, and holds one of them until it is opened."""

    def __init__(self, model, held_pass):
        self.rows = []  # of each pass
        self.held_pass = held_pass
        self.reached = threading.Event()
        self.opened = threading.Event()
        model.register_forward_pre_hook(self)

    def __call__(self, module, inputs):
        self.rows.append(len(inputs[0]))
        if len(self.rows) == self.held_pass:
            self.reached.set()
            assert self.opened.wait(PATIENCE)


@pytest.mark.parametrize("draft", ["default", "corrected", "dynamic"])
def test_from_any_thread_each_result_equals_its_run_alone(draft):
    model = llamagen(caption=(6, 5))
    options = {} if draft == "default" else {"draft": draft} | small(draft)
    decoder = ld.Decoder(model, drafter_for(model), **options)
    settings = [{"cfg_scale": 1}, {"temperature": 0}, {"top_k": 3}, {"prefix": [3, 1]}, {}]
    settings += [{"prefix": [2] * 16}]
    requests = [ld.Request(torch.randn(3, 5), seed=i, **settings[i % 6]) for i in range(12)]

    def client(request):
        return server.submit(request).result(PATIENCE)

    with decoder.serve(batch_size=3) as server, ThreadPoolExecutor(5) as clients:
        found = list(clients.map(client, requests))
    assert found == [decoder.generate([request])[0] for request in requests]


def test_leaving_the_block_finishes_every_request():
    decoder = ld.Decoder(llamagen())
    with decoder.serve(batch_size=2, seed=7) as server:
        futures = [server.submit(label) for label in (0, 1, 2, 0, 1)]
    assert [future.result(0) for future in futures] == decoder.generate([0, 1, 2, 0, 1], seed=7)
    assert not any(thread.name == "lantern-serve" for thread in threading.enumerate())
    with pytest.raises(RuntimeError, match="only inside"):
        server.submit(0)


def test_leaving_by_an_exception_cancels_every_request():
    model = llamagen(grid=8)
    gate = Gate(model, held_pass=2)
    with pytest.raises(KeyError), ld.Decoder(model, nodes=1).serve(batch_size=2) as server:
        futures = [server.submit(0) for _ in range(5)]
        futures[-1].add_done_callback(lambda _: gate.opened.set())
        assert gate.reached.wait(PATIENCE)
        raise KeyError
    assert all(future.cancelled() for future in futures) and len(gate.rows) < 8


def test_a_request_joins_those_that_are_running():
    """The second also needs guidance, for which the first's batch has no memory."""
    model = llamagen(grid=6)
    requests = [ld.Request(0, cfg_scale=1), ld.Request(1)]
    decoder = ld.Decoder(model, nodes=1)
    expected = decoder.generate(requests)
    gate = Gate(model, held_pass=3)
    with ld.Decoder(model, nodes=1).serve() as server:
        first = server.submit(requests[0])
        assert gate.reached.wait(PATIENCE)
        second = server.submit(requests[1])
        gate.opened.set()
    assert [first.result(0), second.result(0)] == expected
    assert gate.rows[:8] == [1] * 5 + [2, 4, 4]


def test_a_cancelled_request_gives_up_its_turn():
    model = llamagen(grid=6)
    decoder = ld.Decoder(model, nodes=1)
    expected = decoder.generate([0, 1, 2])
    gate = Gate(model, held_pass=3)
    with decoder.serve(batch_size=1) as server:
        running, queued, last = (server.submit(label) for label in (0, 1, 2))
        assert gate.reached.wait(PATIENCE)
        assert running.cancel() and queued.cancel()
        assert wait([running, queued], 0).done == {running, queued}
        gate.opened.set()
    assert last.result(0) == expected[2] and not last.cancel()
    assert len(gate.rows) == 5 + model.length


def test_a_fault_fails_one_future():
    model = llamagen()
    expected = ld.Decoder(model, nodes=4).generate([0, 0, 0, 2])
    model.cls_embedding.embedding_table.weight[1] = torch.nan
    with ld.Decoder(model, nodes=4).serve() as server:
        first, overflow, invalid, last = (server.submit(label) for label in (0, 1, 9, 2))
    assert [first.result(0), last.result(0)] == [expected[0], expected[3]]
    with pytest.raises(ValueError, match="BAD_LOGITS"):
        overflow.result(0)
    with pytest.raises(ValueError, match="label 9"):
        invalid.result(0)


@pytest.mark.parametrize("broken_pass", [1, 3])
def test_the_server_outlives_a_pass_that_raises(broken_pass):
    model = llamagen()
    decoder = ld.Decoder(model, nodes=1)
    expected = decoder.generate([2], seed=1)
    passes = itertools.count(1)

    def fail(*_):
        if next(passes) == broken_pass:
            raise ZeroDivisionError

    model.register_forward_hook(fail)
    with decoder.serve() as server:
        assert isinstance(server.submit(0).exception(PATIENCE), ZeroDivisionError)
        assert [server.submit(2).result(PATIENCE)] == expected


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_the_engine_makes_the_models_gpu_current(monkeypatch):
    decoder = ld.Decoder(llamagen())
    gpu = torch.device("cuda", 1)
    switch = mock.MagicMock()
    monkeypatch.setattr(ld.ImageModel, "device", gpu)
    monkeypatch.setattr(torch.cuda, "device", switch)
    with decoder._working():
        assert switch.mock_calls == [mock.call(gpu), mock.call().__enter__()]
