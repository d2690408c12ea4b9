import importlib.util
import os

import pytest
import torch

from lantern_kernels import triton
from lantern_kernels.core import hardware
from lantern_kernels.core.versions import TORCH
from lantern_kernels.dispatch import backends
from support import emulator, interpreter

# The kernels' tests also run on a torch that is too old for the decoder, and without Triton.
pytest_plugins = ["support.clock", "support.commands"] if TORCH >= (2, 4) else []
HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON and not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    interpreter.patch_once_a_launch()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def parameters(item):
    """Those of a test's parameters that are text, such as a back end's name."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    return {name: value for name, value in given.items() if isinstance(value, str)}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("gaudi") and not importlib.util.find_spec("habana_frameworks"):
        pytest.skip("needs a Gaudi card")
    uses_triton = item.get_closest_marker("triton") or "triton" in parameters(item).values()
    if uses_triton and not (HAS_TRITON and triton.builds_all_kernels()):
        pytest.skip("needs a recent Triton")


@pytest.fixture(autouse=True)
def seeded():
    """torch seeds itself anew in each process, and a test must not pass or fail by chance."""
    torch.manual_seed(0)


@pytest.fixture
def device(request):
    """A GPU if there is one. Otherwise the kernels take CPU tensors, interpreted or emulated."""
    params = parameters(request.node)
    on_cpu = "cpu" in (params.get("backend"), params.get("fused_or_reference"))
    return torch.device("cpu" if on_cpu or not torch.cuda.is_available() else "cuda:0")


@pytest.fixture(params=["reference", "cpu", "triton", "cuda"])
def backend(request, device, monkeypatch):
    if request.param == "cuda" and device.type == "cpu":
        emulator.install(monkeypatch)
    yield request.param
    backends.choose.cache_clear()


@pytest.fixture(params=["reference", "cpu", "triton"])
def fused_or_reference(request):
    """For the operations that have no CUDA C++ kernel."""
    return request.param


@pytest.fixture(params=["block per node", "block per request"])
def schedule(request, backend, monkeypatch):
    """Forces each of the fused kernels' schedules in turn."""
    per_node = request.param == "block per node"
    monkeypatch.setattr(hardware, "block_per_node", lambda *_: per_node)


def pytest_collection_modifyitems(items):
    def redundant(item):  # only the GPU's kernels have schedules
        params = parameters(item)
        per_node = params.get("schedule") == "block per node"
        return per_node and params.get("backend") in ("reference", "cpu")

    items[:] = [item for item in items if not redundant(item)]
