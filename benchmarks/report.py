"""Runs the benchmarks, and writes their tables and chart at the end of docs/speed.md.

A GPU's go to docs/measured-gpu.md.

python benchmarks/report.py [pytest's arguments]

The page is rewritten as figures come in, so a run that is stopped or killed keeps them.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ratios
from lantern_decode.evaluation.report import markdown_table, save_figure
from lantern_decode.extras import need
from lantern_decode.io import files
from lantern_kernels.selfcheck.machine import find_device, hardware, versions
from ratios import Cell, Table

HERE = Path(__file__).parent
SAVE_SECONDS = 10
# Without the current folder, whose unbuilt source would hide the installed package's extensions.
PYTEST = "import sys, pytest; sys.path = list(filter(None, sys.path)); sys.exit(pytest.main())"

METHOD = """\
Every figure is from one run of `python benchmarks/report.py`, which wrote what follows. Times
are medians for one call, over rotating inputs. ± is one standard error within that run: a shared
machine drifts by more between runs. *eager* is wall clock with a wait after each call, *graph* is
a CUDA graph of many calls, and *host* leaves out the wait. A row in bold says how many times as
fast the first method is."""
HEADING = "## Measured on "  # from this line on, the page is the report's
UNFINISHED = "This run did not finish, and the benchmarks that it did not reach are missing."
FAILED = "Some benchmarks failed in this run, and their cells are missing."


def bandwidth() -> float:
    """Bytes a second that the GPU reads and writes in a large copy."""
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(10):
        began = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 2 * source.nbytes / min(times)


def read_tables(figures: Path, rate: float | None) -> dict[str, Table]:
    """With the GPU's `rate` in bytes a second, a cell that notes its `bytes` also gives a floor."""
    lines = figures.read_text().split("\n")[:-1]  # without one that is only partly written
    cells = [Cell(*json.loads(line)) for line in lines]
    floors = []
    for cell in cells:
        size = cell.notes.pop("bytes", None)
        if size and rate:
            row = f"floor: reading its bytes at the {rate / 1e12:.2f} TB/s of a copy"
            microseconds = 1e6 * size / rate
            floors.append(Cell(cell.table, row, cell.column, microseconds, None, "µs", False, {}))
    return ratios.tables_of(cells + floors)


def first_cell(table: Table) -> Cell:
    return next(cell for row in table.values() for cell in row.values())


def markdown(title: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    rows = []
    for style, part in (("{}", table), ("**{}**", ratios.ratios(table))):
        for name, row in part.items():
            cells = [style.format(ratios.text(row[x])) if x in row else "" for x in columns]
            rows.append([name, *cells])
    return f"### {title}\n\n" + markdown_table([first_cell(table).unit, *columns], rows).rstrip()


def chart(path: Path, tables: dict[str, Table]) -> None:
    """Each table's first column."""
    heights = [len(table) + 2 for table in tables.values()]
    size = (8, 0.27 * sum(heights))
    figure = need("matplotlib.figure", "bench").Figure(size, layout="constrained")
    axes = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        first = first_cell(table)
        cells = [row[first.column] for row in table.values() if first.column in row]
        values = [cell.value for cell in cells]
        bars = axis.barh([cell.row for cell in cells], values)
        axis.bar_label(bars, [ratios.text(cell._replace(notes={})) for cell in cells], fontsize=7)
        axis.set_title(f"{title} ({first.column}, {first.unit})", fontsize=8, loc="right")
        axis.set(xticks=[], xlim=(0, 1.35 * max(values)))
        axis.tick_params(labelsize=7)
        axis.invert_yaxis()
    save_figure(figure, path)


def write_page(page: Path, head: list[str], tables: dict[str, Table], *, charted: bool) -> None:
    if not tables:
        return  # the last run's page is worth more than an empty one
    before = page.read_text(encoding="utf-8") if page.exists() else "# Speed\n"
    kept = before.partition(f"\n{HEADING}")[0].rstrip()
    parts = [kept, *head, *(markdown(title, table) for title, table in tables.items())]
    if charted:
        chart(page.with_suffix(".png"), tables)
        parts.append(f"![The tables' first columns]({page.stem}.png)")
    files.write_text(page, "\n\n".join(parts) + "\n")


def report(benchmarks: Path, page: Path, arguments: list[str]) -> int:
    """Runs the folder `benchmarks`. Returns pytest's exit status, or 130 after an interrupt."""
    device = find_device()
    head = [HEADING + hardware(device), f"{versions()}.", METHOD]
    rate = None
    if device.type == "cuda":
        rate = bandwidth()
        torch.cuda.empty_cache()
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        figures = Path(file.name)
        command = [sys.executable, "-c", PYTEST, str(benchmarks), *arguments]
        command.append(f"--ignore={benchmarks / 'test_acceptance.py'}")  # it times nothing
        variables = os.environ | {"LANTERN_FIGURES": file.name}
        process = subprocess.Popen(command, env=variables)
        status = None
        try:
            while status is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(SAVE_SECONDS)
                write_page(page, [*head, UNFINISHED], read_tables(figures, rate), charted=False)
        except KeyboardInterrupt:
            status = 130
        finally:
            process.kill()
            process.wait()
        ending = {0: [], 1: [FAILED]}.get(status, [UNFINISHED])
        write_page(page, [*head, *ending], read_tables(figures, rate), charted=True)
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as `timeout` sends
    name = "measured-gpu.md" if torch.cuda.is_available() else "speed.md"
    raise SystemExit(report(HERE, HERE.parent / "docs" / name, sys.argv[1:]))
