"""Measured figures as tables, with our rows set against the others. A row is "method, settings"."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

OURS = ("cpu", "cuda", "triton", "our adapter")  # unless a benchmark says otherwise
TIMES = ("µs", "ms", "s")


class Cell(NamedTuple):
    table: str
    row: str
    column: str
    value: float
    error: float | None  # one standard error; None for a count, or a single measurement
    unit: str
    ours: bool
    notes: dict[str, Any]


Table = dict[str, dict[str, Cell]]  # by row, then by column


def tables_of(cells: Iterable[Cell]) -> dict[str, Table]:
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        tables[cell.table][cell.row][cell.column] = cell
    return tables


def _ratio(ours: Cell, theirs: Cell) -> Cell:
    ratio = theirs.value / ours.value
    error = None
    if ours.error is not None and theirs.error is not None:
        error = ratio * math.hypot(ours.error / ours.value, theirs.error / theirs.value)
    return ours._replace(value=ratio, error=error, unit="×", notes={})


def ratios(table: Table) -> Table:
    """How many times as fast each of our times is as each other method's with the same settings."""
    times = [cell for row in table.values() for cell in row.values() if cell.unit in TIMES]
    found: Table = defaultdict(dict)
    for ours in (cell for cell in times if cell.ours):
        method, _, settings = ours.row.partition(", ")
        for theirs in (cell for cell in times if not cell.ours):
            rival, _, same = theirs.row.partition(", ")
            if (same, theirs.column, theirs.unit) == (settings, ours.column, ours.unit):
                name = f"{method} against {rival}, {settings}".removesuffix(", ")
                found[name][ours.column] = _ratio(ours, theirs)
    return found


def text(cell: Cell) -> str:
    """Three significant digits, the error rounded up to as many places, and the notes."""
    places = 2 - math.floor(math.log10(abs(cell.value))) if cell.value else 0
    shown = max(places, 0)
    figure = f"{round(cell.value, places):,.{shown}f}"
    if cell.error is not None:
        step = 10.0**-places
        figure += f" ± {math.ceil(round(cell.error / step, 6)) * step:,.{shown}f}"
    notes = ", ".join(f"{value} {name}" for name, value in cell.notes.items())
    return f"{figure} ({notes})" if notes else figure
