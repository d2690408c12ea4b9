"""Where a call goes when a back end is banned, declines it, or cannot build its kernel."""

import sys
import types
import warnings

import pytest
import torch
from torch import Tensor

from lantern_kernels.dispatch import backends, library

CPU = torch.device("cpu")
X = torch.zeros(1)
MARKS = {"reference": 0, "cuda": 1, "triton": 2}
FAULTS = {}  # what each made-up kernel does before it answers


def mark(x: Tensor) -> Tensor:
    return x + MARKS["reference"]


operation = library.define(mark, torch.empty_like)


def served_by(backend="auto", call=operation):
    return list(MARKS)[int(call(X, backend))]


def decline():
    raise NotImplementedError("its heads are too wide")


def fail_in_triton():
    import triton

    triton.jit("no function")


@pytest.fixture(autouse=True)
def two_back_ends(monkeypatch):
    """`cuda` and `triton` both serve `mark` on a CPU, and each leaves its own mark."""

    def declare(name):
        def kernel(x):
            FAULTS.get(name, lambda: None)()
            return x + MARKS[name]

        module = types.SimpleNamespace(mark=kernel)
        path = f"lantern_kernels.{name}.{__name__.rpartition('.')[2]}"
        monkeypatch.setitem(sys.modules, path, module)
        return types.SimpleNamespace(
            DEVICES=("cpu",), OPERATIONS={"mark", "other"}, why_not=lambda device: None
        )

    monkeypatch.setattr(backends, "FUSED", {name: declare(name) for name in ("cuda", "triton")})
    monkeypatch.setattr(backends, "_banned", {})
    yield
    FAULTS.clear()
    backends.choose.cache_clear()
    backends.next_after.cache_clear()


def test_a_last_resort_comes_after_the_other_fused_back_ends():
    backends.FUSED["cuda"].LAST_RESORT = {"mark"}
    assert served_by() == "triton"
    assert backends.choose("other", "auto", CPU) == "cuda"
    FAULTS["triton"] = decline
    assert served_by() == "cuda"


def test_a_ban_covers_one_operation_on_one_device():
    assert served_by() == "cuda"
    backends.ban("cuda", CPU, "its mark is wrong", "mark")
    with pytest.warns(UserWarning, match="from the cuda back end: its mark is wrong"):
        assert served_by() == "triton"
    with pytest.raises(RuntimeError, match="cannot run mark: its mark is wrong"):
        served_by("cuda")
    assert backends.choose("other", "auto", CPU) == "cuda"
    assert backends.choose("mark", "cuda", torch.device("meta")) == "cuda"


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_back_end_declines_one_call(compiled):
    call = torch.compile(operation, backend="eager", fullgraph=True) if compiled else operation
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "falling back")
        FAULTS["cuda"] = decline
        assert served_by("auto", call) == "triton"
        with pytest.raises(RuntimeError, match="cuda back end cannot run mark: its heads are"):
            served_by("cuda", call)
        FAULTS["triton"] = decline
        assert served_by("auto", call) == "reference"
        FAULTS.clear()
        assert served_by("auto", call) == "cuda"


def test_a_kernel_that_triton_cannot_build_is_left_for_good():
    backends.FUSED["cuda"].LAST_RESORT = {"mark", "other"}
    FAULTS["triton"] = fail_in_triton
    with pytest.raises(RuntimeError, match="Triton .* cannot build mark"):
        served_by("triton")
    with pytest.warns(UserWarning, match="triton back end: Triton .* cannot build mark"):
        assert served_by() == "cuda"
    FAULTS.clear()
    assert served_by() == "cuda"
    assert backends.choose("other", "auto", CPU) == "triton"


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_any_other_error_is_not_hidden(name):
    FAULTS["cuda"] = decline
    FAULTS[name] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        served_by()
