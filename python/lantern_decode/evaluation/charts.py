"""A sweep's charts. Rows come in `report.in_order`, so the first is plain decoding."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..extras import need
from .report import save_figure, setting, shown
from .rows import Row

_SHAPES = ("drafter", "nodes", "window", "tree", "depth", "beam", "k")
_MARKERS = "os^DvP*Xph<>"


def _figure(width: float, height: float) -> Any:
    return need("matplotlib.figure", "sweep").Figure((width, height), layout="constrained")


def _budget(row: Row) -> str:
    symbol = "λ" if row.method["rule"] == "lantern++" else "δ"
    return f"{symbol} {setting(row, 'budget')}" if setting(row, "budget") else ""


def _shape(row: Row, rows: Sequence[Row]) -> str:
    """The settings that tell it from other rows of its draft and rule."""
    like = [r for r in rows if all(r.method[key] == row.method[key] for key in ("draft", "rule"))]
    varied = [name for name in _SHAPES if len({setting(r, name) for r in like}) > 1]
    words = (f"{name} {shown(row, name, rows) or 'default'}" for name in varied)
    plainer = {"drafter yes": "drafter", "drafter default": "no drafter"}
    return ", ".join(plainer.get(word, word) for word in words)


def _join(*parts: str) -> str:
    return ", ".join(filter(None, parts)).replace("$", r"\$")


def _kind(row: Row) -> str:
    return _join(setting(row, "draft"), setting(row, "rule"))


def _draw_series(axis: Any, x: str, series: list[Row], labels: list[str], **style: Any) -> None:
    across, up = ([row.figures[name] for row in series] for name in (x, "distance"))
    xs, ys = ([figure.value for figure in figures] for figures in (across, up))
    errors = ([figure.error or 0 for figure in figures] for figures in (up, across))
    axis.errorbar(xs, ys, *errors, linestyle="none", elinewidth=0.6, alpha=0.35, **style)
    axis.plot(xs, ys, linewidth=1, **style)
    for label, point in zip(labels, zip(xs, ys, strict=True), strict=True):
        place = {"xytext": (4, 4), "textcoords": "offset points"}
        axis.annotate(label, point, fontsize=7, color=style["color"], **place)


def trade_off(path: Path, rows: list[Row], distance: str) -> None:
    """A line joins the budgets of one method in rising order, or the sizes of an exact one."""
    rows = [row for row in rows if {"distance", "speed_up"} <= row.figures.keys()]
    drafts, rules = (list(dict.fromkeys(r.method[key] for r in rows)) for key in ("draft", "rule"))
    figure = _figure(13, 6)
    axes = figure.subplots(1, 2, sharey=True)
    names = {"tokens_a_step": "tokens a step", "speed_up": "speed-up over plain decoding"}
    lines: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        fixed = _shape(row, rows) if _budget(row) else setting(row, "drafter")
        lines.setdefault((_kind(row), fixed), []).append(row)
    for axis, (x, name) in zip(axes, names.items(), strict=True):
        floor, error = rows[0].figures["distance"]
        axis.axhspan(floor - (error or 0), floor + (error or 0), color="0.92")
        axis.axhline(floor, color="gray", linestyle=":", label="plain decoding")
        for (kind, _), series in lines.items():
            draft, rule = (series[0].method[key] for key in ("draft", "rule"))
            style = {"color": f"C{rules.index(rule)}", "marker": _MARKERS[drafts.index(draft) % 12]}
            labels = [_budget(row) or _shape(row, rows) for row in series]
            if _budget(series[-1]):  # the line has one shape, so it is named once
                labels[-1] = _join(labels[-1], _shape(series[-1], rows))
            _draw_series(axis, x, series, labels, **style)
            axis.lines[-1].set_label(kind)
        axis.set(xlabel=name)
        axis.margins(x=0.15)
    axes[0].set(ylabel=f"{distance} (lower is better)")
    handles, labels = axes[0].get_legend_handles_labels()
    named = dict(zip(labels, handles, strict=True))
    figure.legend(named.values(), named, loc="outside right upper", fontsize="small")
    save_figure(figure, path)


def acceptance(path: Path, rows: list[Row]) -> None:
    """By depth, a line a row; and over the image, a map a row."""
    rows = [row for row in rows if row.by_depth]
    if not rows:
        return
    columns = math.ceil(len(rows) ** 0.5)
    tiers = math.ceil(len(rows) / columns)
    figure = _figure(7 + 1.5 * columns, max(4.5, 1.7 * tiers + 0.5))
    left, right = figure.subfigures(1, 2, width_ratios=[6, 1 + 1.5 * columns])
    depth, maps = left.subplots(), right.subplots(tiers, columns, squeeze=False).flatten()
    for number, (row, cell) in enumerate(itertools.zip_longest(rows, maps)):
        cell.set_axis_off()
        if row is None:
            continue
        detail = _join(_budget(row), _shape(row, rows))
        style = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}
        depths = range(1, len(row.by_depth) + 1)
        depth.plot(depths, row.by_depth, marker=".", label=_join(_kind(row), detail), **style)
        picture = cell.imshow(row.by_cell, vmin=0, vmax=1)
        cell.set_title(f"{_kind(row)}\n{detail}", fontsize=7)
    deepest = max(sum(share >= 0.01 for share in row.by_depth) for row in rows)
    depth.set(xlabel="depth of the draft", ylabel="share of steps that accept it")
    depth.set(xlim=(0.7, deepest + 1.3), ylim=(0, 1))
    depth.xaxis.get_major_locator().set_params(integer=True)
    depth.legend(fontsize=7, ncols=1 + len(rows) // 20, loc="upper right")
    right.colorbar(picture, ax=maps, shrink=0.6, label="share of tokens that were accepted drafts")
    save_figure(figure, path)


def ambiguity(path: Path, top: Tensor) -> None:
    figure = _figure(10, 4)
    spread, along = figure.subplots(1, 2)
    for name, values in zip(("top 1", "top 10"), top.unbind(2), strict=True):
        label = f"{name} (median {values.median():.2f})"
        spread.hist(
            values.clamp(max=1).flatten(), 40, range=(0, 1), density=True, alpha=0.6, label=label
        )
        along.plot(values.mean(0))
    spread.set(xlabel="probability", ylabel="density of tokens")
    along.set(xlabel="position in the image", ylabel="mean probability", ylim=(0, 1.02))
    spread.legend()
    save_figure(figure, path)
