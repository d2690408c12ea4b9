"""A sweep's charts. Rows come in `report.in_order`, so the first is plain decoding.

A row has the same number in every chart. A point's color is its rule, and its marker its draft.
"""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..extras import need
from .report import numbered_names, save_figure, setting
from .rows import Row

# Okabe and Ito's colors, which stay apart under color blindness.
_COLORS = {"exact": "#0072b2", "bounded": "#009e73", "lantern": "#d55e00", "lantern++": "#cc79a7"}
_MARKERS = {"none": "*", "recall": "o", "corrected": "s", "jacobi": "^", "dynamic": "D"}
_MARKERS |= {"static": "v"}
_OWN_COLORS = ("#e69f00", "#56b4e9", "#8c564b", "#bcbd22", "#5e3c99", "black")
_OWN_MARKERS = "PXph<>"
_KEY_ROWS = 36  # in a column of the key
_FONT_SIZE = 8
_LABEL_HEIGHT = 14  # in pixels at 100 dots an inch, with a margin
_DIGIT_WIDTH = 7.5
_MARKER_WIDTH = 9


def _figure(width: float, height: float) -> Any:
    return need("matplotlib.figure", "sweep").Figure((width, height), 100, layout="constrained")


def _labels(rows: Sequence[Row]) -> list[str]:
    return [name.replace("$", r"\$") for name in numbered_names(rows)]  # $ would begin a formula


def _styles(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Built-in rules and drafts look the same in every sweep. A user's own take spare styles."""

    def table(name: str, fixed: dict[str, str], spare: Sequence[str]) -> dict[str, str]:
        own = sorted({row.method[name] for row in rows} - fixed.keys())
        return fixed | dict(zip(own, itertools.cycle(spare)))

    colors = table("rule", _COLORS, _OWN_COLORS)
    markers = table("draft", _MARKERS, _OWN_MARKERS)
    return [
        {"color": colors[row.method["rule"]], "marker": markers[row.method["draft"]]}
        for row in rows
    ]


def _offsets() -> Iterator[np.ndarray]:
    """Places around a point, in pixels, the nearest first."""
    for radius in range(13, 700, 6):
        for angle in np.linspace(0, 2 * np.pi, radius // 3 * 2, endpoint=False) + np.pi / 4:
            yield radius * np.array([np.cos(angle), np.sin(angle)])


def _number_points(axis: Any, points: dict[int, tuple[float, float]]) -> None:
    """Puts each number in the nearest place that no marker or other number holds."""
    centers = axis.transData.transform(list(points.values()))
    taken = centers  # [n,2]: the middle of each box that is in the way
    sizes = np.full_like(taken, _MARKER_WIDTH)
    for (number, point), center in zip(points.items(), centers, strict=True):
        size = np.array([_DIGIT_WIDTH * len(str(number)) + 4, _LABEL_HEIGHT])
        for offset in _offsets():
            place = center + offset
            inside = axis.bbox.contains(*place - size / 2) and axis.bbox.contains(*place + size / 2)
            if inside and (2 * abs(taken - place) >= sizes + size).any(1).all():
                break
        taken = np.vstack([taken, place])
        sizes = np.vstack([sizes, size])
        where = axis.transData.inverted().transform(place)
        axis.plot(*zip(point, where, strict=True), color="0.5", linewidth=0.5, zorder=1)
        backing = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0}
        axis.text(*where, str(number), size=_FONT_SIZE, ha="center", va="center", bbox=backing)


def _series(row: Row) -> tuple[str, ...]:
    """What the rows of one line share: all but the budget, or without one, all but the size."""
    free = ("budget",) if setting(row, "budget") else ("nodes", "window", "tree", "depth", "beam")
    return tuple(
        f"{name} {value}" for name, value in sorted(row.method.items()) if name not in free
    )


def trade_off(path: Path, rows: list[Row], distance: str) -> None:
    """A line joins the budgets of one method in rising order, or the sizes of an exact one."""
    styles = _styles(rows)
    labels = _labels(rows)
    drawn = [n for n, row in enumerate(rows) if {"distance", "speed_up"} <= row.figures.keys()]
    lines: dict[tuple[str, ...], list[int]] = {}
    for n in drawn:
        lines.setdefault(_series(rows[n]), []).append(n)
    key_columns = math.ceil(len(drawn) / _KEY_ROWS)
    key_width = key_columns * (0.8 + 0.065 * max(map(len, labels)))
    figure = _figure(11 + key_width, 7)
    axes = figure.subplots(1, 2, sharey=True)
    titles = {"tokens_a_step": "tokens a step", "speed_up": "speed-up over plain decoding"}
    floor, error = rows[0].figures["distance"]
    points = [{n + 1: _point(rows[n], across) for n in drawn} for across in titles]
    for axis, across, placed in zip(axes, titles, points, strict=True):
        axis.axhspan(floor - (error or 0), floor + (error or 0), color="0.92", zorder=0)
        axis.axhline(floor, color="0.5", linestyle=":", linewidth=1)
        for series in lines.values():
            xs, ys = zip(*(placed[n + 1] for n in series), strict=True)
            x_errors = [rows[n].figures[across].error or 0 for n in series]
            y_errors = [rows[n].figures["distance"].error or 0 for n in series]
            style = styles[series[0]]
            bars = {"ecolor": style["color"], "elinewidth": 0.6, "alpha": 0.35}
            axis.errorbar(xs, ys, y_errors, x_errors, fmt="none", **bars)
            axis.plot(xs, ys, linewidth=1, markersize=5, **style)
        axis.set(xlabel=titles[across])
        axis.margins(0.1)
    distances = [y for _, y in points[0].values()]
    if max(distances) > 10 * min(distances) > 0:  # one bad row would flatten all the others
        axes[0].set(yscale="log", ylim=(min(distances) / 1.6, max(distances) * 1.6))
        axes[0].yaxis.get_major_locator().set_params(subs=(1, 2, 5), numticks=30)
        axes[0].yaxis.set_major_formatter("{x:g}")
        axes[0].yaxis.set_minor_formatter("")
    axes[0].set(ylabel=f"{distance} (lower is better; the gray band is plain decoding's)")
    line = need("matplotlib.lines", "sweep").Line2D
    figure.legend(
        [line([], [], linestyle="none", markersize=5, **styles[n]) for n in drawn],
        [labels[n] for n in drawn],
        loc="outside right upper",
        ncols=key_columns,
        fontsize=_FONT_SIZE,
        title="color: rule; marker: draft",
    )
    figure.draw_without_rendering()  # numbers are placed in pixels, so the layout must be final
    figure.set_layout_engine("none")
    for axis, placed in zip(axes, points, strict=True):
        axis.set_autoscale_on(False)
        _number_points(axis, placed)
    save_figure(figure, path)


def _point(row: Row, across: str) -> tuple[float, float]:
    return row.figures[across].value, row.figures["distance"].value


def acceptance(path: Path, rows: list[Row]) -> None:
    """Two views of each row on one scale of color: by depth, and over the image."""
    drafted = {label: row for label, row in zip(_labels(rows), rows, strict=True) if row.by_depth}
    if not drafted:
        return
    deepest = max(1, *(sum(share >= 0.01 for share in row.by_depth) for row in drafted.values()))
    shares = [(row.by_depth + [0] * deepest)[:deepest] for row in drafted.values()]
    # Lines break after commas only: textwrap leaves no-break spaces whole.
    glued = (label.replace(" ", "\xa0").replace(",\xa0", ", ") for label in drafted)
    titles = [textwrap.fill(label, 26) for label in glued]
    tier_height = 1.5 + 0.13 * max(title.count("\n") for title in titles)
    columns = math.ceil(len(drafted) ** 0.5)
    tiers = math.ceil(len(drafted) / columns)
    widths = [5 + 0.065 * max(map(len, drafted)), 1.2 + 1.7 * columns]
    figure = _figure(max(10, sum(widths)), 1 + max(2.5, tier_height * tiers, 0.18 * len(drafted)))
    left, right = figure.subfigures(1, 2, width_ratios=widths)

    left.suptitle("steps that accept a draft at each depth")
    depth = left.subplots()
    edges = (0.5, deepest + 0.5, len(drafted) - 0.5, -0.5)
    depth.imshow(shares, vmin=0, vmax=1, aspect="auto", extent=edges, interpolation="nearest")
    depth.set_yticks(range(len(drafted)), list(drafted), size=_FONT_SIZE)
    depth.set(xlabel="depth of the draft")
    depth.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

    right.suptitle("tokens that were accepted drafts")
    maps = right.subplots(tiers, columns, squeeze=False).flatten()
    for cell in maps:
        cell.set_axis_off()
    for cell, title, row in zip(maps, titles, drafted.values(), strict=False):
        picture = cell.imshow(row.by_cell, vmin=0, vmax=1, interpolation="nearest")
        cell.set_title(title, size=_FONT_SIZE - 1)
    right.colorbar(picture, ax=maps, shrink=0.6, label="share, in both panels")
    save_figure(figure, path)


def ambiguity(path: Path, top: Tensor) -> None:
    """`top` is [images,length,2]. It is drawn in grays, since colors stand for rules."""
    figure = _figure(10, 4)
    spread, along = figure.subplots(1, 2)
    grays = {"likeliest token": "0.1", "ten likeliest together": "0.6"}
    for (name, gray), values in zip(grays.items(), top.unbind(2), strict=True):
        flat = values.clamp(max=1).flatten()
        spread.hist(flat, 40, (0, 1), density=True, color=gray, histtype="step", linewidth=2)
        along.plot(values.mean(0), color=gray, label=f"{name} (median {values.median():.2f})")
    spread.set(xlabel="probability", ylabel="density of tokens")
    along.set(xlabel="position in the image", ylabel="mean probability", ylim=(0, 1.02))
    figure.legend(loc="outside upper center", ncols=2)
    save_figure(figure, path)
