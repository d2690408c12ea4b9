"""Measure speed against quality over a grid of drafts and rules. Resumes if it was stopped."""

import functools
import itertools
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

from torch import Tensor

from ..decoder import Decoder
from ..evaluation import charts, quality, report, rows, timing
from ..evaluation.ambiguity import top_probabilities
from ..evaluation.quality import Metric
from ..evaluation.rows import Row
from ..extras import need
from ..io import checkpoints, files, fingerprints, images, prompts, runs
from . import format1, identity, methods, options, sweep_metrics
from .methods import Method, Methods
from .progress import image_progress

_OUTPUTS = ("sweep.*", "ambiguity.png", "acceptance.png", "rows/*")
_PLAIN = Method()


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR")
    add("--count", type=options.positive, default=500, help="images a row (default: 500)")
    add("--batch-size", type=options.positive, default=8, help="default: 8")
    options.add_prompts(parser)
    methods.add_arguments(parser, several=True)
    sweep_metrics.add_arguments(parser)
    options.add_model(parser)
    options.add_sampling(parser)


def _grid(args: Namespace, available: Methods, trees: list[object]) -> list[Method]:
    """Plain decoding, then every combination of the flags that makes a difference."""
    lists = {name: getattr(args, name) or [None] for name in ("k", "ratio", "window")}
    lists |= {"delta": args.delta or [0.1, 0.4], "tree": trees}
    lists["draft"] = args.draft or (["dynamic", "static"] if args.drafter else []) + ["jacobi"]
    lists["rule"] = args.rule or list(methods.RULES)
    points = (dict(zip(lists, point, strict=True)) for point in itertools.product(*lists.values()))
    grid = list(dict.fromkeys([_PLAIN, *(available.choose(**point) for point in points)]))
    for method in grid:
        available.decoder(method)  # a bad setting should not wait for its row
    for flag in methods.unused_flags(args, grid):
        warnings.warn(f"{flag} has no effect on any row", stacklevel=1)
    return grid


class _Sweep:
    """Fills a folder's rows."""

    def __init__(self, args: Namespace, available: Methods, chosen: list[int | str]) -> None:
        self.args, self.available, self.model = args, available, available.model
        self.prompts, self.folder = chosen, args.out / "rows"

    @functools.cached_property
    def _baseline(self) -> Decoder:
        return self.available.decoder(_PLAIN)

    def _draw(self, method: Method, seed: int, path: Path) -> timing.Drawn:
        plain = method == _PLAIN
        decoder = self._baseline if plain else self.available.decoder(method)
        with image_progress(len(self.prompts), self.model.length, name=path.stem) as progress:
            drawn = timing.draw(
                self.model, decoder, self.prompts, seed, self.args.batch_size,
                None if plain else self._baseline, progress,
            )  # fmt: skip
        files.write_tensors(path.with_suffix(".safetensors"), {"tokens": drawn.tokens})
        return drawn

    def reference_tokens(self) -> Tensor:
        """From other seeds than the rows', so that plain against plain shows the noise."""
        path = self.folder / "reference-tokens.safetensors"
        if not path.exists():
            self._draw(_PLAIN, self.args.seed + len(self.prompts), path)
        return checkpoints.read_file(path)["tokens"]

    def _new_row(self, method: Method, path: Path) -> Row:
        drawn = self._draw(method, self.args.seed, path)
        if method == _PLAIN:
            scale = self.available.sampling["cfg_scale"]
            top = top_probabilities(self.model, self.prompts[:64], drawn.tokens[:64], scale)
            charts.ambiguity(self.args.out / "ambiguity.png", top)
        row = Row(method._asdict(), drawn.figures(), {}, drawn.by_depth(), drawn.by_cell())
        files.write_json(path, row.stored())
        return row

    def _complete(
        self, method: Method, path: Path, row: Row | None, metrics: dict[str, Metric]
    ) -> Row:
        """Draws the row if it is new, and measures what it lacks."""
        tokens = path.with_suffix(".safetensors")
        stale = {n: m for n, m in metrics.items() if row is None or row.metrics.get(n) != m.key}
        if row is None or (stale and not tokens.exists()):
            row = self._new_row(method, path)
            stale = metrics
        if stale:
            pictures = quality.pictures_of(self.model, checkpoints.read_file(tokens)["tokens"])
            row.figures |= quality.measure(list(stale.values()), pictures, self.prompts)
            row.metrics |= {name: metric.key for name, metric in stale.items()}
            files.write_json(path, row.stored())
        return row

    def fill(self, grid: list[Method], metrics: dict[str, Metric]) -> list[Row]:
        """The rows of `grid`, and those that earlier grids left in the folder."""
        self.folder.mkdir(exist_ok=True)
        earlier = rows.read_all(self.folder)
        paths = {Method.from_settings(row.method): path for path, row in earlier.items()}
        table = []
        for method in dict.fromkeys([*grid, *paths]):
            name = "-".join(x.partition("@")[0] for x in (method.draft, method.rule))
            path = paths.get(method, self.folder / f"{name}-{runs.digest(method)[:8]}.json")
            if method in grid or path.with_suffix(".safetensors").exists():
                table.append(self._complete(method, path, earlier.get(path), metrics))
            else:
                table.append(_without_stale(earlier[path], metrics))
        return report.in_order(table)


def _without_stale(row: Row, metrics: dict[str, Metric]) -> Row:
    """A row without tokens cannot be measured again, and must not show another metric's figures."""
    stale = [metric for name, metric in metrics.items() if row.metrics.get(name) != metric.key]
    for column in (column for metric in stale for column in metric.columns):
        row.figures.pop(column, None)
    return row


def _report(args: Namespace, table: list[Row]) -> None:
    distance = "FID" if args.features == "inception" else "FD"
    text = report.table(table, distance)
    files.write_text(args.out / "sweep.md", text)
    report.write_csv(args.out / "sweep.csv", table)
    charts.trade_off(args.out / "sweep.png", table, distance)
    charts.acceptance(args.out / "acceptance.png", table)
    print(text, end="")


def run(args: Namespace) -> None:
    if args.count < 2:
        raise ValueError("--count must be at least 2 for a Fréchet distance")
    if runs.rank_and_size()[1] > 1:
        raise ValueError("a sweep times one device; run it without torchrun")
    for module in ("matplotlib", "torchmetrics"):
        need(module, "sweep")
    references = images.find(args.reference) if args.reference else []
    trees = [methods.parse_tree(given) for given in args.tree or [None]]
    recorded = runs.recorded(args.out, _OUTPUTS)
    model, entries = options.load(args)
    first = format1.chose_from_the_first(recorded)
    if first:
        entries = prompts.cycle(entries, args.count)
    else:
        entries = prompts.spread(prompts.one_caption_an_image(entries), args.count)

    available = Methods(args, model)
    grid, sweep = (
        _grid(args, available, trees),
        _Sweep(args, available, [e.prompt for e in entries]),
    )
    contents = (
        runs.digest(sorted(map(str, fingerprints.of_files(references)))) if references else None
    )
    metrics = sweep_metrics.choose(args, model, references, contents, sweep.reference_tokens)

    settings = {"command": "sweep"} | identity.of_model(args, model)
    settings |= identity.of_sampling(available.sampling, model)
    settings |= {flag: getattr(args, flag) for flag in ("count", "seed", "batch_size")}
    settings |= {"device": model.device.type, "prompts": runs.digest(sweep.prompts)}
    settings |= {"choice": "first" if first else None, "reference": contents}

    def upgrade(old: runs.Settings) -> runs.Settings:
        keys = {name: metric.key for name, metric in metrics.items()}
        return format1.sweep(old, settings, available, args, references, keys)

    # Real images may replace plain sampling as the reference, but not one another once used.
    used = recorded.get("reference") and (args.out / "rows/reference.safetensors").exists()
    with runs.claim(args.out, settings, _OUTPUTS, upgrade, () if used else ["reference"]):
        _report(args, sweep.fill(grid, metrics))
