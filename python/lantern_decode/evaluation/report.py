"""A sweep's table and plots."""

import csv
import io
from pathlib import Path
from typing import Any

from torch import Tensor

from ..extras import need
from ..io import files

Row = dict[str, Any]


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])


def table(rows: list[Row], distance: str) -> str:
    titles = {
        "draft": "Draft", "rule": "Rule", "k": "k", "budget": "Delta or ratio",
        "tokens_a_step": "Tokens a step", "speed_up": "Speed-up", "pooled_share": "Pooled share",
        "distance": distance, "clip_score": "CLIP score",
    }  # fmt: skip
    keys = [key for key in titles if any(row.get(key) is not None for row in rows)]
    cells = [[_cell(row.get(key)) for key in keys] for row in rows]
    return markdown_table([titles[key] for key in keys], cells)


def write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    files.write_text(path, text.getvalue())


def _figure() -> tuple[Any, Any]:
    figure = need("matplotlib.figure", "sweep").Figure((10, 4), layout="constrained")
    return figure, figure.subplots(1, 2)


def save_figure(figure: Any, path: Path) -> None:
    with files.replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def plot_trade_off(path: Path, rows: list[Row], distance: str) -> None:
    """The first row is plain decoding, whose distance is the floor."""
    figure, axes = _figure()
    drafts, rules = (list(dict.fromkeys(row[key] for row in rows)) for key in ("draft", "rule"))
    names = {"tokens_a_step": "tokens a step", "speed_up": "speed-up over plain decoding"}
    for axis, (key, name) in zip(axes, names.items(), strict=True):
        for draft, rule in dict.fromkeys((row["draft"], row["rule"]) for row in rows):
            series = [row for row in rows if (row["draft"], row["rule"]) == (draft, rule)]
            axis.plot(
                [row[key] for row in series], [row["distance"] for row in series],
                marker="os^D"[drafts.index(draft)], color=f"C{rules.index(rule)}",
                label=f"{draft}, {rule}",
            )  # fmt: skip
        axis.axhline(rows[0]["distance"], color="gray", linestyle=":", label="plain decoding")
        axis.set(xlabel=name, ylabel=distance)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", fontsize="small")
    save_figure(figure, path)


def plot_ambiguity(path: Path, top: Tensor) -> None:
    figure, (spread, along) = _figure()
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
