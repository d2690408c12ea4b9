"""A sweep's rows: a JSON file of figures each, beside a file of the tokens that it drew."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import BadValue
from ..io import checkpoints, runs


class Estimate(NamedTuple):
    value: float
    error: float | None = None  # one standard error


def mean(values: ArrayLike) -> Estimate:
    x = np.asarray(values, dtype=float)
    return Estimate(float(x.mean()), float(x.std(ddof=1) / len(x) ** 0.5) if len(x) > 1 else None)


@dataclass
class Row:
    method: dict[str, Any]  # the draft, the rule and their settings
    figures: dict[str, Estimate]
    metrics: dict[str, str] = field(default_factory=dict)  # what each was last measured with
    by_depth: list[float] = field(default_factory=list)  # share of steps that accept d + 1 drafts
    by_cell: list[list[float]] = field(default_factory=list)  # share of tokens that were drafts
    nodes_chosen: int | None = None  # what "auto" took
    drafter_used: bool | None = None  # likewise: recall can be faster without its drafter

    def stored(self) -> dict[str, Any]:
        return vars(self)


def read_all(folder: Path) -> dict[Path, Row]:
    found = {}
    for path in sorted(runs.written(folder, ["*.json"])):
        try:
            row = Row(**checkpoints.read_json(path))
            row.figures = {name: Estimate(*pair) for name, pair in row.figures.items()}
        except (TypeError, AttributeError):
            raise BadValue(f"{path} is not a row of this sweep; move it away") from None
        found[path] = row
    return found
