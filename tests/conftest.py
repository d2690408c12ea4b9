import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from lantern_decode.engine import tuner
from lantern_decode.engine.runner import Runner
from lantern_kernels import backends
from support import emulator, interpreter

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    interpreter.patch_once_a_launch()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("gaudi") and not importlib.util.find_spec("habana_frameworks"):
        pytest.skip("needs a Gaudi card")


@pytest.fixture(autouse=True)
def seeded():
    """torch seeds itself anew in each process, and a test must not pass or fail by chance."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """`nodes="auto"` reads this clock, so that no test depends on the machine's load.

    After `clock(cost)`, a step of n nodes takes cost(n) seconds. It returns the sizes that run.
    """
    now, ran, step = [0.0], [], Runner.step

    def start(cost, network=0):
        def timed(runner, images, size):
            now[0] += cost(size.nodes) + network * size.network
            ran.append(size.nodes)
            step(runner, images, size)

        monkeypatch.setattr(Runner, "step", timed)
        return ran

    monkeypatch.setattr(tuner, "perf_counter", lambda: now[0])
    start(lambda nodes: max(1, nodes / 4))
    return start


@pytest.fixture
def device(request):
    """A GPU if there is one. Otherwise the kernels take CPU tensors, interpreted or emulated."""
    params = getattr(getattr(request.node, "callspec", None), "params", {})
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
    monkeypatch.setattr(backends, "block_per_node", lambda *_: per_node)


def pytest_collection_modifyitems(items):
    def redundant(item):  # only the GPU's kernels have schedules
        params = getattr(getattr(item, "callspec", None), "params", {})
        per_node = params.get("schedule") == "block per node"
        return per_node and params.get("backend") in ("reference", "cpu")

    items[:] = [item for item in items if not redundant(item)]


@pytest.fixture(scope="session")
def hub():
    """Returns a hub model's name once its files are here, and skips if they cannot be had."""
    from lantern_decode.io.checkpoints import locate

    def fetch(name):
        try:
            locate(name)
        except FileNotFoundError as error:
            pytest.skip(str(error))
        return name

    return fetch


@pytest.fixture
def lantern(capsys):
    """Runs the command in this process. Returns what it printed, or its one line of complaint."""
    from lantern_decode.cli.main import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        output, errors = capsys.readouterr()
        assert status == int(fails), errors
        assert not fails or errors.count("\n") == 1, errors
        return errors if fails else output + errors

    return run


@pytest.fixture
def torchrun():
    def run(*arguments):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        command = [*launch, "--nproc-per-node=2", "-m", "lantern_decode", *map(str, arguments)]
        subprocess.run(command, check=True, timeout=300)

    return run
