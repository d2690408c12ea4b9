"""Sets our rows against the others of the same table. A row is "method, settings"."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

OURS = ("cpu", "cuda", "triton", "our adapter")
Cells = dict[str, dict[str, dict[str, Any]]]  # by row, then by column


def tables_of(cells: Iterable[dict[str, Any]]) -> dict[str, Cells]:
    tables: dict[str, Cells] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        tables[cell["table"]][cell["row"]][cell["column"]] = cell
    return tables


def ratios(cells: Cells) -> dict[str, dict[str, float]]:
    """How many times as fast each of our rows is as each other method with the same settings."""
    found = {}
    for row, ours in cells.items():
        method, _, settings = row.partition(", ")
        for other, theirs in cells.items() if method in OURS else ():
            rival, _, same = other.partition(", ")
            if rival not in OURS and same == settings:
                shared = (column for column in ours if column in theirs)
                found[f"{method} against {rival}, {settings}"] = {
                    column: theirs[column]["us"] / ours[column]["us"] for column in shared
                }
    return found


def text(ratio: float) -> str:
    return f"{ratio:,.{(ratio < 2) + (ratio < 20)}f}×"
