"""Measuring speed against quality over a grid of drafts and rules, in a run that can resume."""

import dataclasses
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ..engine.memory import default_batch_size
from ..errors import BadType, BadValue
from ..evaluation import quality
from ..evaluation.reference import Reference
from ..evaluation.rows import Row
from ..extras import need
from ..io import fingerprints, runs
from ..io.prompts import one_caption_an_image
from ..method import Method
from ..method import grid as combinations
from . import limits, migrations, sweep_metrics
from .model_files import Model, RunModel, as_files
from .plan import Plan, Prompts, Sampling, entries_for, open_prompts
from .progress import Report, silent
from .run_folder import RunFolder, lock, wait_for_the_others
from .sweep_metrics import Metrics
from .sweep_rows import Rows

_OUTPUTS = ("sweep.*", "ambiguity.png", "acceptance.png", "sheet.png", "rows/*")
AXES = ("draft", "rule", "nodes", "window", "tree", "depth", "beam", "k", "delta", "ratio")


class Swept(NamedTuple):
    """Under torchrun each process has the rows that were there when it ended."""

    rows: list[Row]  # each has a `method` and its `figures`, in the table's order
    table: str  # as in sweep.md
    failed: dict[str, str]  # the reason, by the row's name


def sweep(
    model: Model,
    prompts: Prompts,
    out: str | os.PathLike[str],
    *,
    grid: Mapping[str, Sequence[Any] | None] | None = None,
    drafter: str | Path | None = None,
    metrics: Metrics | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    count: int = 500,
    batch_size: int | None = None,
    progress: Report = silent,
) -> Swept:
    """Writes a table and charts with a row for each method. Another grid adds rows to the folder.

    The arguments that are not listed are `generate`'s.

    Args:
        grid: lists of `Method`'s arguments, such as {"rule": ["bounded"], "delta": [0.1, 0.4]}.
            Plain decoding is a row, and so is each combination that makes a difference. By
            default, every draft that can run under every rule.
        count: images a row.
    """
    limits.check("--seed", seed, limits.SEED, -limits.SEED)
    limits.check("--count", count, limits.IMAGES_A_ROW, 2)  # a Fréchet distance needs two
    limits.check("--batch-size", batch_size, limits.BATCH_SIZE)
    grid = grid or {}
    methods, unread = _methods(grid, drafter)
    for module in ("matplotlib", "torchmetrics"):
        need(module, "sweep")
    metrics = metrics or Metrics()
    reference = Reference(Path(metrics.reference)) if metrics.reference else None
    files = as_files(model)
    opened = open_prompts(prompts)
    run = RunFolder(out, "sweep", _OUTPUTS)
    migrations.translate(run, files)

    source = RunModel(files, run.recorded, drafter)
    entries = entries_for(source.outline, opened, run.pinned)
    migrations.finish_sweep(run, source, entries)
    chosen = one_caption_an_image(entries)
    plan = Plan(source.outline, chosen, count, seed, sampling or Sampling(), run.pinned)
    plan.check(begun=False)  # a row with a failed image has no figures
    for method in methods:
        method.resolved(source.outline, 1)  # refuses more neighbors than there are codes
    settings = {"count": count} | plan.settings() | {"device": source.device.type}
    batch_size = batch_size or run.recorded.get("batch_size")
    run.check(source.outlined() | settings | ({"batch_size": batch_size} if batch_size else {}))

    paths = reference.files if reference else []
    contents = runs.digest(sorted(map(str, fingerprints.of_files(paths)))) if paths else None

    def reference_pictures() -> Iterable[Image.Image]:
        if reference:
            return reference.pictures(*source.loaded.image_size())
        return quality.pictures_of(source.loaded, rows.reference_tokens())

    folder = run.path / "rows"
    captions = not source.outline.labels
    measures = sweep_metrics.load(
        metrics, source.device, captions, folder, contents, reference_pictures
    )
    trees = grid.get("tree") or []
    migrations.finish_rows(run, source, metrics, measures, (paths, contents), trees)
    # Real images may replace plain sampling as the reference, but not one another once used.
    used = run.recorded.get("reference") and (folder / sweep_metrics.REFERENCE).exists()
    free = [] if used else ["reference"]
    settings["reference"] = contents
    run.check(settings, free)
    fingerprint = source.drafter_fingerprint
    methods = [dataclasses.replace(m, drafter=m.drafter and fingerprint) for m in methods]
    run.check(source.fingerprints)

    # A row's decoder and plain decoding's each hold a cache.
    batch_size = batch_size or max(1, default_batch_size(source.loaded, 16) // 2)
    settings = source.settings() | settings | {"batch_size": batch_size}
    rows = Rows(folder, source, plan, batch_size, measures, progress)
    rows.check(methods)
    with run.claim(settings, free):
        if runs.rank_and_size()[0] == 0:
            plan.announce()
            for name in unread:
                warnings.warn(f"--{name} has no effect on any row", stacklevel=2)
        failed = rows.fill(methods)
        with lock(run.path):
            found, table = rows.report("FID" if metrics.features == "inception" else "FD")
    wait_for_the_others()
    return Swept(found, table, failed)


def _methods(
    grid: Mapping[str, Sequence[Any] | None], drafter: str | Path | None
) -> tuple[list[Method], list[str]]:
    """The grid's rows, and the names of the settings that none of them reads."""
    for name, values in grid.items():
        if name not in AXES:
            raise BadValue(f"a sweep's grid takes {', '.join(AXES)}, not {name!r}")
        if isinstance(values, str) or not isinstance(values, Sequence | None):
            raise BadType(f"the grid's {name} must be a list, such as [{values!r}]")
    # Most combinations of a large grid are the same row, but each has to be looked at.
    points = math.prod(len(values or [None]) for values in grid.values())
    limits.check("the number of combinations", points, limits.COMBINATIONS)
    methods, unread = combinations(drafter=str(drafter) if drafter else None, **grid)
    limits.check("the number of rows", len(methods), limits.ROWS)
    for method in methods:
        method.stored()  # refuses a draft or a rule that has no name
    return methods, unread
