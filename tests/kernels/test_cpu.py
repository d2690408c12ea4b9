"""What is particular to the CPU back end: instruction sets, threads, its build, and sanitizers."""

import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import lantern_kernels as lk
from lantern_kernels import selfcheck
from lantern_kernels.cpu import extension
from lantern_kernels.dispatch import backends
from lantern_kernels.selfcheck.case import SMALL
from lantern_kernels.selfcheck.compare import check_eagerly
from support import sanitized
from support.cases import random_case, results

CPU = torch.device("cpu")
CASES = pytest.mark.parametrize("case", selfcheck.CASES, ids=lambda case: case.name)


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setattr(extension, "native", extension._Native())
    backends.choose.cache_clear()
    yield
    backends.choose.cache_clear()


def test_auto_takes_the_widest_set():
    assert backends.choose("verify", "auto", CPU) == "cpu"
    theirs = torch.backends.cpu.get_cpu_capability().lower()
    assert next(iter(extension.libraries())) == (theirs if "avx" in theirs else "baseline")


@CASES
def test_every_operation_in_every_set(case, each_set):
    for sizes in (sanitized.ODD._replace(dtype=torch.float16), SMALL._replace(dtype=torch.float32)):
        for _ in each_set():
            check_eagerly(case, sizes, "cpu", CPU)


def test_random_requests_in_every_set(each_set):
    for seed in range(300, 400):
        case = random_case(seed)
        expected = case.expected()
        for _ in each_set():
            found = results(case.run("cpu", CPU, random.Random(seed)))
            assert all(y is None or x == y for x, y in zip(found, expected, strict=True)), seed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [256, 1], ids=["vectors", "scalars"])
def test_every_16_bit_float_is_read_and_rounded_as_torch_does(dtype, width, each_set):
    every = torch.arange(2**16, dtype=torch.int32).short().view(dtype)
    # Equal scores average two values: each with itself, and with the next, which makes a tie.
    pairs = torch.stack([every.repeat(2), torch.cat([every, every.roll(1)])]).view(2, -1, 1, width)
    v = pairs.movedim(0, 2)
    expected = (v.float().sum(2, keepdim=True) / 2).to(dtype)
    for _ in each_set():
        zeros = torch.zeros_like(v)
        found = lk.tree_attention(zeros[:, :, :1], zeros, v, lk.Tree.chain(1), 1, backend="cpu")
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_exp_is_accurate_down_to_the_denormals(each_set):
    logits = torch.linspace(-110, 0, 200_000)
    exact = logits.double().exp()
    for _ in each_set():
        p = lk.distribution(logits, backend="cpu").double()
        # The last token's weight is 1, so it gives the scale, whose product is one more rounding.
        np.testing.assert_allclose(p, exact * p[-1], rtol=3e-7, atol=2**-149)
        tiny = lk.distribution(torch.tensor([0, -88, -103, -104.5, -torch.inf]), backend="cpu")
        assert tiny.tolist() == torch.tensor([0, -88, -103, -104.5, -torch.inf]).exp().tolist()


def test_top_k_survives_a_misleading_sample(each_set):
    logits = torch.rand(16384, generator=torch.Generator().manual_seed(0))
    logits.view(64, -1)[:, :16] += 1  # just the columns from which the floor is guessed
    for _ in each_set():
        p = lk.distribution(logits, top_k=1000, backend="cpu")
        assert torch.equal(p > 0, logits >= logits.topk(1000).values[-1])


@CASES
def test_threads_change_no_bit(case):
    inputs, before, found = case.inputs(SMALL._replace(batch=7), 0), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(tree_leaves(case.call("cpu", *(x.clone() for x in inputs))))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


def test_a_call_releases_the_gil():
    seeds, out = torch.arange(8), torch.empty(8, 100_000)
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    sys.setswitchinterval(1000)  # so that nothing else hands it over
    try:
        other.start()
        go.set()
        for _ in range(2000):
            if not ran:
                extension.native.uniforms(seeds=seeds, counter=seeds, out=out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_every_operation_returns_in_a_forked_child():
    done = subprocess.run(
        [sys.executable, "-m", "support.forking"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_variable_chooses_a_set(unloaded, monkeypatch):
    monkeypatch.setenv("LANTERN_CPU_SET", "baseline")
    assert extension.instruction_set() == "baseline"
    monkeypatch.setenv("LANTERN_CPU_SET", "mmx")
    with pytest.raises(ValueError, match="LANTERN_CPU_SET is 'mmx'"):
        lk.sample(torch.ones(2), torch.zeros(1))


def test_without_the_extension_the_first_call_says_why(unloaded, monkeypatch):
    monkeypatch.setitem(sys.modules, "lantern_kernels.cpu._bindings", None)
    with pytest.warns(UserWarning, match=r"was not built .* needs g\+\+"):
        assert lk.sample(torch.ones(2), torch.zeros(1)).tolist() == [0]
    with pytest.raises(RuntimeError, match="was not built"):
        lk.sample(torch.ones(2), torch.zeros(1), backend="cpu")


def test_a_build_without_a_compiler_succeeds(tmp_path):
    env = os.environ | {"CXX": str(tmp_path / "absent"), "LANTERN_NO_CUDA": "1"}
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True)
    assert done.returncode == 0 and b"No CPU back end" in done.stderr
    assert not list(tmp_path.iterdir())


def test_random_bits_under_sanitizers_with_16_lanes():
    done = sanitized.run()
    assert done.returncode == 0, f"{done.stdout.split()[-1:]}\n{done.stderr[-6000:]}"
