import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import lantern_kernels as lk
from lantern_kernels import __main__ as command
from lantern_kernels import selfcheck
from lantern_kernels.cpu import extension
from lantern_kernels.dispatch import backends
from lantern_kernels.selfcheck import compare, first_use, jobs, peers, report
from lantern_kernels.selfcheck.case import TINY
from lantern_kernels.selfcheck.jobs import Job, Outcome

CPU = torch.device("cpu")
NAMED = {case.name: case for case in selfcheck.CASES}


@pytest.fixture
def no_bans(monkeypatch):
    monkeypatch.setattr(backends, "_banned", {})
    monkeypatch.setattr(first_use, "_checked", set())
    yield
    backends.choose.cache_clear()
    backends.next_after.cache_clear()


def test_every_operation_has_a_case():
    served = set().union(*(declared.OPERATIONS for declared in backends.FUSED.values()))
    assert {case.operation for case in selfcheck.CASES} == served


@pytest.mark.triton
def test_every_back_end_is_accounted_for(monkeypatch, capsys, device):
    monkeypatch.setattr(sys, "argv", ["lantern_kernels", "--only", "sample"])
    assert command.main() == 0
    output = capsys.readouterr().out
    rows = [line.split()[1:3] for line in output.splitlines() if line.startswith("sample ")]
    assert rows[:2] == [["reference", "ok"], ["triton", "ok"]] and rows[-1] == ["noise", "and"]
    assert device.type == "cuda" or (["cpu", "ok"] in rows and "cuda back end: unusable" in output)


def test_no_failure_hides_the_rest(capsys):
    wrong = functools.partial(compare.compare, torch.tensor([1, 2]), [torch.tensor([1, 3])])
    runs = {
        "wrong": wrong,
        "raises": functools.partial(int, "x"),
        "crashes": functools.partial(signal.raise_signal, signal.SIGKILL),
        "fine": functools.partial(Outcome, 2e-6),
    }
    assert report.print_report(CPU, [Job("x", *item) for item in runs.items()]) == 1
    *rows, _, _, count, failed = capsys.readouterr().out.splitlines()[-8:]
    assert [" ".join(row.split()[2:]) for row in rows] == [
        "FAILS output 0 differs in 1 of 2 entries; at [1] it is 2, not 3",
        "FAILS ValueError: invalid literal for int() with base 10: 'x'",
        "FAILS the process died (Killed)",
        "ok 2.0",
    ]
    assert count.startswith("1 of 4 checks") and "x (crashes)" in failed


def test_a_hang_is_ended():
    [(_, outcome)] = jobs.run([Job("x", "hangs", functools.partial(time.sleep, 600))], 0.1)
    assert outcome == Outcome(note="no answer in 0.1 s", failed=True)


def test_a_graph_that_ignores_new_inputs_fails(monkeypatch):
    case = NAMED["compact_cache"]
    held = compare.check_eagerly(case, TINY, "cpu", CPU)
    compare.check_in_a_graph(case, TINY, "cpu", held)
    monkeypatch.setattr(compare, "capture", lambda step, _: functools.cache(lambda: step().clone()))
    with pytest.raises(compare.Mismatch, match="in a graph"):
        compare.check_in_a_graph(case, TINY, "cpu", held)


def test_sdpa_does_the_same_work():
    inputs, expected = compare.example(NAMED["tree_attention"], TINY, 0)
    compare.compare(peers.PEERS[0].prepare(*inputs)(), expected)


def test_sound_back_ends_pass_the_guard(no_bans, device):
    """Whatever modes a program has put torch in."""
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            selfcheck.guard(device, torch.bfloat16)
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert not backends._banned and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kernel", [lambda out, **_: out.zero_(), None], ids=["wrong", "raises"])
def test_auto_leaves_only_the_operation_that_fails(kernel, no_bans, monkeypatch):
    monkeypatch.setattr(first_use, "CASES", [NAMED["sample"], NAMED["uniforms"]])
    monkeypatch.setattr(extension.native, "sample", kernel)
    selfcheck.guard(CPU, torch.float32, unused=["sample"])
    assert not backends._banned
    with pytest.warns(UserWarning, match="falling back from the cpu back end: its sample failed"):
        selfcheck.guard(CPU, torch.float32)
    assert lk.sample(torch.tensor([0, 1.0]), torch.zeros(1)).tolist() == [1]
    assert backends.choose("uniforms", "auto", CPU) == "cpu"


def test_the_guard_runs_once_for_a_device_and_sizes(no_bans, monkeypatch):
    kernel = mock.Mock(wraps=extension.native.sample)
    monkeypatch.setattr(first_use, "CASES", [NAMED["sample"]])
    monkeypatch.setattr(extension.native, "sample", kernel)
    for vocabulary, calls in [(3000, 1), (3000, 1), (4000, 2)]:
        selfcheck.guard("cpu", torch.float32, vocabulary=vocabulary)
        assert kernel.call_count == calls


def test_the_guard_checks_the_kernel_for_the_logits_dtype(no_bans, monkeypatch):
    kernel = mock.Mock(wraps=lk.distribution)
    monkeypatch.setattr(first_use, "CASES", [NAMED["distribution"]])
    monkeypatch.setattr(lk, "distribution", kernel)
    for given, expected in [(None, torch.bfloat16), (torch.float32, torch.float32)]:
        selfcheck.guard(CPU, torch.bfloat16, logits_dtype=given)
        assert kernel.call_args.args[0].dtype == expected


def test_a_declined_case_is_no_failure(no_bans, monkeypatch):
    kernel = mock.Mock(side_effect=NotImplementedError("too wide"))
    monkeypatch.setattr(first_use, "CASES", [NAMED["sample"]])
    monkeypatch.setattr(extension.native, "sample", kernel)
    selfcheck.guard(CPU, torch.float32)
    assert kernel.called and not backends._banned
    outcome = report._run_backend(NAMED["sample"], TINY, "cpu", CPU)
    assert outcome == Outcome(note="the cpu back end cannot run sample: too wide", skipped=True)


def test_a_peer_verifies_the_cases_own_inputs():
    def ours(**arguments):
        parents = lk.Tree(arguments.pop("parents"))
        return lambda: lk.verify(parents=parents, **arguments).tokens

    inputs, expected = compare.example(NAMED["verify_exact"], TINY, 0)
    assert torch.equal(peers.verify_peer("ours", ours).prepare(*inputs)(), expected[0])


def test_a_dead_device_names_the_way_round(no_bans, monkeypatch):
    def die(*_, **__):
        monkeypatch.setattr(torch, "ones", die)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(first_use, "CASES", [NAMED["sample"]])
    monkeypatch.setattr(extension.native, "sample", die)
    with pytest.raises(OSError, match="illegal memory access.* LANTERN_SKIP=cpu"):
        selfcheck.guard(CPU, torch.float32)
    monkeypatch.setenv("LANTERN_SKIP", "cpu")
    with pytest.warns(UserWarning, match="LANTERN_SKIP names it"):
        selfcheck.guard(CPU, torch.float32)


def test_an_unbuilt_checkout_gives_way_to_the_installed_package(tmp_path):
    checkout = tmp_path / "checkout"
    site = tmp_path / "site"
    package = Path(lk.__file__).parent
    shutil.copytree(package, checkout / package.name, ignore=shutil.ignore_patterns("*.so"))
    (site / package.name).mkdir(parents=True)
    (site / package.name / "__init__.py").touch()
    (site / package.name / "__main__.py").write_text("import sys; print('installed', sys.argv[1:])")
    output = subprocess.check_output(
        [sys.executable, "-m", package.name, "--only", "x"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert output == b"installed ['--only', 'x']\n"
