"""One way to time everything, so that rows of a table can be compared."""

import json
import math
import os
import time

import pytest
import torch

import lantern_kernels as lk
import ratios
from lantern_kernels.dispatch import backends

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
GRAPH_CALLS = 48  # in one replay, which makes the replay's own launch and wait negligible
ROW_SECONDS = 0.5  # on a CPU, about what each figure gets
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


@pytest.fixture
def threads():
    """`threads(n)` gives torch, and so the `cpu` back end, n threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def record():
    """`record(table, row, column, value, error)` adds a figure, with its standard error.

    A table has one `unit`. In a table of times, a row that is `ours` is set against each other
    method with the same settings. `notes` go beside the figure.
    """

    def add(table, row, column, value, error=None, unit="µs", *, ours=None, **notes):
        if ours is None:
            ours = row.partition(", ")[0] in ratios.OURS
        error = None if error is None else float(error)
        cell = ratios.Cell(table, row, str(column), float(value), error, unit, ours, notes)
        CELLS.append(cell)
        if path := os.environ.get("LANTERN_FIGURES"):  # report.py reads it, however this run ends
            with open(path, "a") as file:
                file.write(json.dumps(cell) + "\n")

    return add


def _wait():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _rounds(seconds):
    """For a round of about this length."""
    usual = 15 if DEVICE.type == "cuda" else max(3, min(200, int(ROW_SECONDS / seconds)))
    return int(os.environ.get("LANTERN_ROUNDS", usual))


def _error_of_median(stats):
    """As for normal noise, where it is sqrt(π/2) times the mean's."""
    return stats.stddev * math.sqrt(math.pi / 2 / stats.rounds) if stats.rounds > 1 else None


@pytest.fixture
def timed(benchmark, record):
    """`timed(calls, table, row, column, mode)` times one of `calls`, which differ only in inputs.

    "graph" replays them in rotation in a CUDA graph, "eager" waits after each, and "host" does
    not count the device. `per` divides the time. The other keywords are `record`'s.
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
            stats = benchmark.stats.stats
            scale = 1e6 / count / per
            error = _error_of_median(stats)
            error = None if error is None else scale * error
            record(table, f"{row}, {mode}", column, scale * stats.median, error, **notes)

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures, with their standard errors")
    for title, table in ratios.tables_of(CELLS).items():
        for row, cells in (table | ratios.ratios(table)).items():
            for column, cell in cells.items():
                line = f"{title} | {row} | {column}, {cell.unit}: {ratios.text(cell)}"
                terminalreporter.write_line(line)
