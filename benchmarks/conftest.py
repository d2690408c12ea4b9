"""One way to time everything, so that rows of a table can be compared."""

import os
import time

import pytest
import torch

import lantern_kernels as lk
import ratios
from lantern_kernels.dispatch import backends

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
GRAPH_CALLS = 48  # in one replay, which makes the replay's own launch and wait negligible
CELLS = []


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def usable():
    """Skips a back end that cannot run here. An interpreted one is not worth timing."""

    def check(backend):
        reason = backends.why_not(backend, DEVICE)
        if reason or (backend == "triton" and DEVICE.type == "cpu"):
            pytest.skip(f"the {backend} back end: {reason or 'it is only interpreted here'}")

    return check


def _wait():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _rounds(seconds):
    """For a round of about this length. On a CPU each row gets about a second."""
    usual = 15 if DEVICE.type == "cuda" else max(3, min(200, int(1 / seconds)))
    return int(os.environ.get("LANTERN_ROUNDS", usual))


@pytest.fixture
def timed(benchmark):
    """`timed(calls, table, row, column, mode)` times one of `calls`, which differ only in inputs.

    "graph" replays them in rotation in a CUDA graph, "eager" waits after each, and "host" does
    not count the device. `per` divides the time, and `notes` go beside it.
    """

    def run(calls, table, row, column, mode="eager", *, per=1, repeat=GRAPH_CALLS, **notes):
        if mode != "eager" and DEVICE.type == "cpu":
            pytest.skip("needs a CUDA GPU")
        count = len(calls) if mode == "eager" else repeat

        def rotate():
            for turn in range(count):
                calls[turn % len(calls)]()
                if mode == "eager":
                    _wait()

        with torch.no_grad():
            began = time.perf_counter()
            calls[0]()
            rounds = _rounds(count * (time.perf_counter() - began))
            if DEVICE.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                calls[0]()
                notes["peak MB"] = round((torch.cuda.max_memory_allocated() - before) / 1e6, 2)
            work = lk.capture(rotate, DEVICE) if mode == "graph" else rotate
            benchmark.group = table
            benchmark.pedantic(
                work if mode == "host" else lambda: (work(), _wait()),
                setup=_wait,
                rounds=rounds,
                warmup_rounds=2 if DEVICE.type == "cuda" else 0,
            )
        if benchmark.stats:
            microseconds = 1e6 * benchmark.stats.stats.median / count / per
            cell = {"table": table, "row": f"{row}, {mode}", "column": column, "us": microseconds}
            benchmark.extra_info.update(cell | {"notes": notes})
            CELLS.append(benchmark.extra_info)

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("median time of one call")
    for title, cells in ratios.tables_of(CELLS).items():
        for row, columns in cells.items():
            for column, cell in columns.items():
                figures = f"{cell['us']:,.1f} us {cell['notes'] or ''}"
                terminalreporter.write_line(f"{title} | {row} | {column}: {figures}")
        for row, columns in ratios.ratios(cells).items():
            figures = "; ".join(f"{column}: {ratios.text(x)}" for column, x in columns.items())
            terminalreporter.write_line(f"{title} | {row} | {figures}")
