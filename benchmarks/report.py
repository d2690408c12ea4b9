"""Runs the benchmarks and writes docs/measured-gpu.md, or -cpu.md, and its chart.

python benchmarks/report.py [pytest's arguments]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import ratios
from lantern_decode.evaluation.report import markdown_table, save_figure
from lantern_decode.io import files
from lantern_kernels.selfcheck.machine import find_device, hardware, versions
from ratios import Cells

ROOT = Path(__file__).parents[1]

METHOD = """\
Every figure is from one run of `python benchmarks/report.py`, which wrote this page. Times are
medians, in µs for one call, over rotating inputs. *eager* is wall clock with a wait after each
call, *graph* is a CUDA graph of many calls, and *host* leaves out the wait. A row with ×
says how many times as fast the first method is. [Speed](speed.md) describes the workloads."""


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


def collect(results: list[dict[str, Any]], rate: float | None) -> dict[str, Cells]:
    measured = [result["extra_info"] for result in results]
    tables = ratios.tables_of(measured)
    for cell in measured:
        if (size := cell["notes"].pop("bytes", None)) and rate:
            floor = f"floor: reading its bytes at the {rate / 1e12:.2f} TB/s of a copy"
            tables[cell["table"]][floor][cell["column"]] = {"us": 1e6 * size / rate, "notes": {}}
    return tables


def columns_of(cells: Cells) -> list[str]:
    return list(dict.fromkeys(column for row in cells.values() for column in row))


def markdown(title: str, cells: Cells) -> str:
    def text(cell: dict[str, Any] | None) -> str:
        if cell is None:
            return ""
        rounded = float(format(cell["us"], ".3g"))
        number = f"{rounded:,.1f}" if rounded < 100 else f"{rounded:,.0f}"
        notes = ", ".join(f"{value} {name}" for name, value in cell["notes"].items())
        return f"{number} ({notes})" if notes else number

    columns = columns_of(cells)
    rows = [[name, *(text(row.get(column)) for column in columns)] for name, row in cells.items()]
    for name, row in ratios.ratios(cells).items():
        rows.append([name, *(f"**{ratios.text(row[x])}**" if x in row else "" for x in columns)])
    return f"## {title}\n\n" + markdown_table(["µs", *columns], rows)


def chart(path: Path, tables: dict[str, Cells]) -> None:
    """Each table's first column."""
    heights = [len(cells) + 2 for cells in tables.values()]
    figure = Figure((8, 0.27 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axis, (title, cells) in zip(axes, tables.items(), strict=True):
        column = columns_of(cells)[0]
        times = {name: row[column]["us"] for name, row in cells.items() if column in row}
        axis.bar_label(axis.barh(list(times), list(times.values())), fmt="{:,.0f}", fontsize=7)
        axis.set_title(f"{title} ({column}, µs)", fontsize=8, loc="right")
        axis.set(xticks=[], xlim=(0, 1.15 * max(times.values())))
        axis.tick_params(labelsize=7)
        axis.invert_yaxis()
    save_figure(figure, path)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "results.json")
        # -P, or the checkout's unbuilt source would hide the installed package and its extensions.
        command = [sys.executable, "-P", "-m", "pytest", "benchmarks", f"--benchmark-json={saved}"]
        command.append("--ignore=benchmarks/test_acceptance.py")  # it times nothing
        status = subprocess.run([*command, *sys.argv[1:]], cwd=ROOT).returncode
        if status not in (0, 1) or not saved.exists() or not saved.stat().st_size:
            return status or 1
        run = json.loads(saved.read_text())
    gpu = torch.cuda.is_available()
    tables = collect(run["benchmarks"], bandwidth() if gpu else None)
    stem = "measured-gpu" if gpu else "measured-cpu"
    parts = [f"# Measured on {hardware(find_device(None))}", f"{versions()}.", METHOD]
    if status:
        parts.append("Some benchmarks failed in this run, and their cells are missing.")
    parts += [markdown(title, cells).rstrip() for title, cells in tables.items()]
    chart(ROOT / "docs" / f"{stem}.png", tables)
    files.write_text(
        ROOT / "docs" / f"{stem}.md",
        "\n\n".join([*parts, f"![The tables' first columns]({stem}.png)\n"]),
    )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
