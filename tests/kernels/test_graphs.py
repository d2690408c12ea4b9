"""torch.compile, opcheck, CUDA graphs, streams, and the capture helper."""

import functools
import gc
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import lantern_kernels as lk
from support import calls

every_call = pytest.mark.parametrize(("call", "backend"), calls.PAIRS, indirect=["backend"])


def worth_compiling():
    """A compiler sees only the registered operation, whichever back end is behind it.

    So a back end that is interpreted or emulated, and slow, needs just one call of each operation.
    """
    pairs = {}
    for call, backend in calls.PAIRS:
        slow = backend in ("triton", "cuda") and not torch.cuda.is_available()
        key = calls.CASES[call].operation if slow else call
        pairs.setdefault((key, backend), (call, backend))
    return list(pairs.values())


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    # torch 2.4 links Inductor's code with -ffast-math, and loading that makes denormals zero.
    torch.set_flush_denormal(False)


@pytest.mark.parametrize(("call", "backend"), worth_compiling(), indirect=["backend"])
def test_fullgraph_and_opcheck(call, backend, device):
    seen = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "lantern_kernels":
                seen[op] = tree_map_only(torch.Tensor, torch.clone, args)
            return op(*args, **(kwargs or {}))

    def run(graph, *args):
        with Record():
            return graph(*args)

    def recording(graph, _):
        return functools.partial(run, graph)

    compiled = torch.compile(call, fullgraph=True, backend=recording)
    for seed in range(2):
        inputs = calls.inputs(call, seed, device)
        # Fused attention in fp16 rounds its weights as well as its result.
        rounding = {"atol": 1e-3, "rtol": 1e-3} if inputs[0].dtype == torch.float16 else {}
        # int16 products and Winograd's convolution round unlike the reference, by as much as
        # test_packing.py and test_convolution.py allow. Here they must equal their eager calls.
        own_rounding = call.__name__ in ("packed_linear", "conv3x3")
        expected = call(backend if own_rounding else "reference", *inputs)
        torch.testing.assert_close(compiled(backend, *inputs), expected, **rounding)
    assert seen
    for op, args in seen.items():
        # The interpreter is slow, and the fake and the schema are the same for every back end.
        brief = backend != "reference" and device.type == "cpu"
        torch.library.opcheck(op, args, **({"test_utils": "test_faketensor"} if brief else {}))


def test_inductor_keeps_a_verdict_a_mutation_and_fresh_randomness(device):
    @torch.compile(fullgraph=True)
    def step(logits, tokens, cache, temperature):
        verdict = lk.verify(logits, tokens, calls.STATIC, temperature=temperature)
        lk.compact_cache(cache, verdict.nodes, 1)
        return verdict

    for batch, temperature in ((1, 1.0), (2, 0.5)):
        logits = torch.zeros(batch, 5, 1024, device=device)
        logits[:, 0, 7] = 100
        tokens = torch.tensor([[0, 3, 7, 0, 0]] * batch, device=device)
        cache = torch.arange(6.0, device=device).repeat(batch, 1, 1)[..., None]
        assert step(logits, tokens, cache, temperature).nodes[0].tolist() == [0, 2, -1, -1, -1]
        assert cache[0].flatten().tolist() == [0, 1, 3, 3, 4, 5]
    assert len({step(logits, tokens, cache, 0.5).tolist()[0][1] for _ in range(30)}) > 25


def test_each_replay_draws_afresh(backend, device):
    torch.manual_seed(0)
    logits, tokens = torch.zeros(1, 1, 1024, device=device), torch.zeros(1, 1, device=device).long()
    step = lk.capture(lambda: lk.verify(logits, tokens, backend=backend), device)
    verdicts = [step() for _ in range(100)]
    assert 88 <= len({verdict.tokens.item() for verdict in verdicts}) <= 100


def check_counting(device):
    count, tokens = (
        torch.zeros(1, device=device),
        torch.zeros(1, 1, dtype=torch.int64, device=device),
    )

    def step():
        count.add_(1)
        logits = -(torch.arange(8.0, device=device) - count).abs()
        return {"count": count, "verdict": lk.verify(logits[None, None], tokens, temperature=0)}

    run = lk.capture(step, "hpu" if device == "cpu" else device)
    outputs = [run() for _ in range(4)]
    assert [out["verdict"].tolist() for out in outputs] == [[[1]], [[2]], [[3]], [[4]]]
    assert [out["count"].item() for out in outputs] == [1, 2, 3, 4]


def aliasing_wrapper(function):
    """As Habana's does: returns the first call's outputs ever after, refreshed only in lists."""
    kept = []

    def replay():
        fresh = function()
        if not kept:
            kept.append(fresh)
        for old, new in zip(kept[0], fresh, strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)
        return kept[0]

    return replay


@pytest.fixture
def habana(monkeypatch):
    hpu = types.SimpleNamespace(wrap_in_hpu_graph_func=aliasing_wrapper)
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.hpu", hpu)


def test_lazy_mode_against_a_stand_in(habana, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    check_counting("cpu")
    monkeypatch.setattr("lantern_kernels.graphs._copy", lambda result: result)
    with pytest.raises(AssertionError):  # so the stand-in does alias
        check_counting("cpu")


def test_otherwise_gaudi_compiles(habana, monkeypatch):
    monkeypatch.delenv("PT_HPU_LAZY_MODE", raising=False)
    compile_with, asked = torch.compile, []

    def compile_eagerly(step, backend, **options):
        asked.append(backend)
        return compile_with(step, backend="aot_eager", fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", compile_eagerly)
    check_counting("cpu")
    assert asked == ["hpu_backend"]


def test_an_hpu_graph_refuses_a_generator(habana, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    logits, tokens, own = torch.zeros(1, 1, 4), torch.zeros(1, 1).long(), torch.Generator()
    with pytest.raises(ValueError, match="pass uniforms"):
        lk.capture(lambda: lk.verify(logits, tokens, generator=own), "hpu")()


@pytest.fixture
def cuda(monkeypatch):
    """A stand-in for `torch.cuda`'s graphs."""
    cuda = mock.MagicMock()
    cuda.graph_pool_handle.side_effect = cuda.Stream.side_effect = lambda *_: object()
    for name in (
        "device",
        "CUDAGraph",
        "graph",
        "graph_pool_handle",
        "Stream",
        "current_blas_handle",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    return cuda


def test_no_old_graph_is_collected_while_one_records(cuda):
    step = lk.capture(gc.isenabled, "cuda:0")
    assert [step(), step(), gc.isenabled()] == [True, False, True]


def test_a_graph_keeps_the_one_whose_memory_it_shares(cuda):
    first = lk.capture(list, "cuda:0")
    second, kept = lk.capture(list, "cuda:0", share=first), weakref.ref(first)
    del first
    assert kept() is not None and second() == []


def test_a_cuda_graph_is_told_of_its_generator_and_shares_memory(cuda):
    logits, tokens, own = torch.zeros(1, 1, 4), torch.zeros(1, 1).long(), torch.Generator()
    first = lk.capture(lambda: lk.verify(logits, tokens, generator=own), "cuda:0")
    steps = [first, lk.capture(list, "cuda:0", share=first), lk.capture(list, "cuda:0")]
    for step in steps * 2:
        step()
    cuda.CUDAGraph().register_generator_state.assert_called_once_with(own)
    a, b, c = (call.args[1:] for call in cuda.graph.call_args_list)
    assert a == b != c

    compiles = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda g, _: compiles.append(g) or g)
    step = lk.capture(lambda: compiled(logits), "cuda:0")
    step(), step()
    assert len(compiles) == 1  # a compile while a graph records would fail


@pytest.mark.gpu
def test_a_cuda_graph_advances_its_generator(device):
    logits, tokens = torch.zeros(1, 1, 1024, device=device), torch.zeros(1, 1, device=device).long()
    own = torch.Generator(device)
    step = lk.capture(lambda: lk.verify(logits, tokens, generator=own), device)
    assert len({step().tokens.item() for _ in range(100)}) >= 88


def test_a_trace_of_cpu_tensors_records_the_work():
    tokens = torch.zeros(1, 1).long()
    traced = make_fx(lambda x: lk.verify(x, tokens, temperature=0).tokens)(torch.eye(4)[None, :1])
    assert traced(torch.eye(4)[None, 2:3]).item() == 2


def test_a_cpu_runs_the_step_and_keeps_its_outputs():
    count = torch.zeros(())
    step = lk.capture(lambda: count.add_(1), "cpu")
    assert [x.item() for x in [step(), step()]] == [1, 2]


def test_another_devices_compiler_sees_plain_operations():
    graphs = []
    compiled = torch.compile(
        calls.verify_static, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    compiled("auto", *calls.inputs(calls.verify_static, 0, "meta"))
    assert "ops.lantern_kernels" not in graphs[0].code and "softmax" in graphs[0].code


@pytest.mark.gaudi
@pytest.mark.parametrize("call", calls.INPUTS)
def test_on_a_gaudi(call):
    import habana_frameworks.torch  # noqa: F401

    check_counting("hpu")
    step = lk.capture(functools.partial(call, "auto", *calls.inputs(call, 0, "hpu")), "hpu")
    expected = call("auto", *calls.inputs(call, 0))
    torch.testing.assert_close([step(), step()], [expected] * 2, check_device=False)


@pytest.mark.gpu
def test_a_cuda_graph_counts(device):
    check_counting(device)


@pytest.mark.gpu
@every_call
def test_a_cuda_graph_reads_new_inputs(call, backend, device):
    held = calls.inputs(call, 0, device)
    step = lk.capture(functools.partial(call, backend, *held), device)
    for seed in range(5):
        inputs = calls.inputs(call, seed)
        for old, new in zip(held, inputs, strict=True):
            old.copy_(new)
        torch.testing.assert_close(step(), call("reference", *inputs), check_device=False)


@pytest.mark.gpu
@every_call
def test_several_streams_on_the_last_device(call, backend):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    streams, found = [torch.cuda.Stream(device) for _ in range(4)], []
    inputs = [calls.inputs(call, seed, device) for seed in range(4)]
    expected = [call(backend, *mine) for mine in inputs]
    assert torch.cuda.current_device() == 0
    torch.cuda.synchronize(device)
    for _ in range(25):
        for stream, mine in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                found.append(call(backend, *mine))
    torch.cuda.synchronize(device)
    torch.testing.assert_close(found, expected * 25, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_100_000_replays_neither_drift_nor_grow(name, device):
    chosen = {
        calls.verify_static: name,
        calls.tree_attention: "triton",
        calls.compact_cache: "triton",
    }
    parts = [functools.partial(c, on, *calls.inputs(c, 0, device)) for c, on in chosen.items()]
    expected = tree_leaves([part() for part in parts])
    drift = torch.zeros((), dtype=torch.int64, device=device)

    def step():
        for found, first in zip(tree_leaves([part() for part in parts]), expected, strict=True):
            drift.add_((found != first).sum())

    replay = lk.capture(step, device)
    replay(), replay()
    before = torch.cuda.memory_allocated()
    for _ in range(100_000):
        replay()
    assert (drift.item(), torch.cuda.memory_allocated()) == (0, before)
