"""A sweep's table, as Markdown and as CSV, and the names of its rows."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..io import files, runs
from .rows import Estimate, Row

_SETTINGS = {
    "draft": "Draft",
    "drafter": "Drafter",
    "nodes": "Nodes",
    "window": "Window",
    "tree": "Tree",
    "depth": "Depth",
    "beam": "Beam",
    "rule": "Rule",
    "k": "k",
    "budget": "Delta or ratio",
}
_FIGURES = {
    "tokens_a_step": "Tokens a step",
    "speed_up": "Speed-up",
    "pooled_share": "Pooled share",
    "distance": "FD",
    "precision": "Precision",
    "recall": "Recall",
    "clip_score": "CLIP score",
}
# The first release's CSV had these, and scripts may read them by their places.
_FIRST_COLUMNS = (
    "draft",
    "rule",
    "k",
    "budget",
    "tokens_a_step",
    "seconds",
    "pooled_share",
    "distance",
    "clip_score",
    "speed_up",
)


def setting(row: Row, name: str) -> str:
    value = row.method.get(name)
    if name == "tree" and value:
        paths = json.dumps(value, separators=(",", ":"))
        return paths if len(paths) <= 24 else f"{len(value)} drafts ({runs.digest(value)[:4]})"
    if value == "auto" and row.nodes_chosen:
        return f"auto ({row.nodes_chosen})"
    if name == "drafter" and value:
        return value[:4]
    if name in ("draft", "rule"):
        return str(value).partition("@")[0]  # a user's own is followed by its file's fingerprint
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def shown(row: Row, name: str, rows: Sequence[Row]) -> str:
    """`setting`, but the only drafter among `rows` needs no fingerprint."""
    if name == "drafter" and setting(row, name) and row.drafter_used is False:
        return "left out"
    only = len({other.method.get("drafter") for other in rows} - {None}) == 1
    return "yes" if name == "drafter" and only and setting(row, name) else setting(row, name)


def _describe(row: Row, values: Mapping[str, str]) -> str:
    """A row's name, from the text of each setting that is to be in it."""
    if row.method["draft"] == "none":
        return "plain decoding"
    forms = {
        "draft": "{}",
        "nodes": "{} nodes",
        "rule": "{}",
        "budget": "ratio {}" if row.method["rule"] == "lantern++" else "delta {}",
    }
    plainer = {"drafter yes": "drafter", "1 nodes": "1 node"}
    parts = (forms.get(key, key + " {}").format(value) for key, value in values.items() if value)
    return ", ".join(plainer.get(part, part) for part in parts)


def name(method: Mapping[str, Any]) -> str:
    """Such as "corrected, drafter, 16 nodes, bounded, k 100, delta 0.4", from `Row.method`."""
    row = Row(dict(method), {})
    return _describe(row, {key: shown(row, key, [row]) for key in _SETTINGS})


def slug(method: Mapping[str, Any]) -> str:
    """`name` for a file. Methods that differ in their drafter alone have the same."""
    words = "none exact" if method["draft"] == "none" else name(method).replace("++", "pp")
    return "-".join(re.findall(r"[A-Za-z0-9_]+(?:\.\d+)?", words))[:100]


def numbered_names(rows: Sequence[Row]) -> list[str]:
    """Each row's number in the table, from 1, and its name."""
    names = (_describe(row, {key: shown(row, key, rows) for key in _SETTINGS}) for row in rows)
    return [f"{number}. {text}" for number, text in enumerate(names, 1)]


def in_order(rows: list[Row]) -> list[Row]:
    """Plain decoding, then by draft and shape, then the exact rule, then by rising budget."""

    def order(row: Row) -> list[Any]:
        values = (row.method.get(name) for name in _SETTINGS)
        first = ("none", "exact", None)
        return [(v not in first, isinstance(v, str), 0 if v is None else v) for v in values]

    return sorted(rows, key=order)


def _cell(figure: Estimate | None) -> str:
    """Rounded where its error begins."""
    if figure is None or not figure.error:
        return f"{figure.value:.3g}" if figure else ""
    places = min(6, max(0, -math.floor(math.log10(figure.error / 2))))
    return f"{figure.value:.{places}f} ± {figure.error:.{places}f}"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])


def _figure_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys([*_FIGURES, *(name for row in rows for name in row.figures)]))


def table(rows: list[Row], distance: str) -> str:
    settings = [name for name in _SETTINGS if any(setting(row, name) for row in rows)]
    figures = [n for n in _figure_names(rows) if any(n in row.figures for row in rows)]
    figures.remove("seconds")
    titles = _SETTINGS | _FIGURES | {"distance": distance}
    header = [titles.get(name, name.removeprefix("score_")) for name in settings + figures]
    cells = [
        [shown(row, name, rows) for name in settings] + [_cell(row.figures.get(n)) for n in figures]
        for row in rows
    ]
    return markdown_table(["Row", *header], [[str(n), *line] for n, line in enumerate(cells, 1)])


def write_csv(path: Path, rows: list[Row]) -> None:
    figures = [name + end for name in _figure_names(rows) for end in ("", "_error")]
    chosen = ("nodes_chosen", "drafter_used")
    columns = dict.fromkeys([*_FIRST_COLUMNS, *_SETTINGS, *chosen, *figures, "name"])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    for row, title in zip(rows, numbered_names(rows), strict=True):
        cells = {name: row.method.get(name) for name in _SETTINGS} | {"name": title}
        cells["tree"] = cells["tree"] and json.dumps(cells["tree"])
        for name, (value, error) in row.figures.items():
            cells |= {name: value, f"{name}_error": error}
        writer.writerow(cells | {name: getattr(row, name) for name in chosen})
    files.write_text(path, text.getvalue())


def save_figure(figure: Any, path: Path) -> None:
    with files.replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
