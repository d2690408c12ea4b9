"""Measure speed against quality over a grid of drafts and rules. Resumes if it was stopped."""

import itertools
import sys
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from .. import drafters
from ..decoder import Decoder
from ..engine.request import Request
from ..evaluation import charts, quality, report, rows, timing
from ..evaluation.ambiguity import top_probabilities
from ..evaluation.quality import Metric
from ..evaluation.rows import Row
from ..extras import need
from ..io import files, fingerprints, images, prompts, runs
from . import format1, identity, methods, options, sweep_metrics
from .methods import Method, Methods
from .progress import image_progress

_OUTPUTS = ("sweep.*", "ambiguity.png", "acceptance.png", "rows/*")
_PLAIN = Method()

Metrics = dict[str, Metric]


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
    lists = {name: getattr(args, name) or [None] for name in methods.FLAGS}
    lists |= {"delta": args.delta or [0.1, 0.4], "tree": trees}
    runnable = [n for n in drafters.NAMES if args.drafter or n not in drafters.NEED_A_NETWORK]
    lists |= {"draft": args.draft or runnable, "rule": args.rule or list(methods.RULES)}
    points = (dict(zip(lists, point, strict=True)) for point in itertools.product(*lists.values()))
    grid = list(dict.fromkeys([_PLAIN, *(available.choose(**point) for point in points)]))
    if "exact" in lists["rule"] or not args.draft:  # otherwise recall's own refusal says why not
        grid = [method for method in grid if method.draft != "recall" or method.rule == "exact"]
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
        self.negative = options.negative_prompt(args, self.model)
        self.requests = [Request(prompt, negative_prompt=self.negative) for prompt in chosen]
        self.baseline = available.decoder(_PLAIN)

    def _draw(self, decoder: Decoder, seed: int, path: Path) -> timing.Drawn:
        rival = None if decoder is self.baseline else self.baseline
        count, hidden = len(self.prompts), runs.rank_and_size()[0] > 0
        with image_progress(count, self.model.length, name=path.stem, hidden=hidden) as progress:
            drawn = timing.draw(
                self.model, decoder, self.requests, seed, self.args.batch_size, rival, progress
            )
        files.write_tensors(path.with_suffix(".safetensors"), {"tokens": drawn.tokens})
        return drawn

    def reference_tokens(self) -> Tensor:
        """From other seeds than the rows', so that plain against plain shows the noise."""
        path = self.folder / "reference-tokens.safetensors"
        if not path.exists():
            self._draw(self.baseline, self.args.seed + len(self.prompts), path)
        return runs.read_back(path)["tokens"]

    def _new_row(self, method: Method, path: Path) -> Row:
        decoder = self.baseline if method == _PLAIN else self.available.decoder(method)
        drawn = self._draw(decoder, self.args.seed, path)
        if method == _PLAIN:
            scale = self.available.sampling["cfg_scale"]
            top = top_probabilities(self.model, self.requests[:64], drawn.tokens[:64], scale)
            charts.ambiguity(self.args.out / "ambiguity.png", top)
        row = Row(method._asdict(), drawn.figures(), {}, drawn.by_depth(), drawn.by_cell())
        if choice := decoder.calibrate(self.requests[: self.args.batch_size]):
            row.nodes_chosen, row.drafter_used = choice.nodes, choice.network
        files.write_json(path, row.stored())
        return row

    def _complete(self, method: Method, path: Path, row: Row | None, metrics: Metrics) -> None:
        """Draws the row if it is new, and measures what it lacks."""
        tokens = path.with_suffix(".safetensors")
        if row is None or (_stale(row, metrics) and not tokens.exists()):
            row = self._new_row(method, path)
        if stale := _stale(row, metrics):
            pictures = quality.pictures_of(self.model, runs.read_back(tokens)["tokens"])
            row.figures |= quality.measure(list(stale.values()), pictures, self.prompts)
            row.metrics |= {name: metric.key for name, metric in stale.items()}
            files.write_json(path, row.stored())

    def fill(self, grid: list[Method], metrics: Metrics) -> int:
        """This process's share of `grid` and of earlier grids' rows. Returns how many failed."""
        self.folder.mkdir(exist_ok=True)
        earlier, failed = rows.read_all(self.folder), 0
        paths = {Method.from_settings(row.method): path for path, row in earlier.items()}
        others = [m for m, path in paths.items() if path.with_suffix(".safetensors").exists()]
        rank, size = runs.rank_and_size()
        for method in [*grid, *(m for m in others if m not in grid)][rank::size]:
            name = "-".join(x.partition("@")[0] for x in (method.draft, method.rule))
            path = paths.get(method, self.folder / f"{name}-{runs.digest(method)[:8]}.json")
            try:
                self._complete(method, path, earlier.get(path), metrics)
            except timing.Fault as fault:
                if method == _PLAIN:
                    raise
                tqdm.write(f"row {path.stem}: {fault}", file=sys.stderr)
                failed += 1
        return failed


def _stale(row: Row, metrics: Metrics) -> Metrics:
    return {name: metric for name, metric in metrics.items() if row.metrics.get(name) != metric.key}


def _report(args: Namespace, metrics: Metrics) -> None:
    """Under torchrun each process reports the rows that are there, and the last has them all."""
    table = report.in_order(list(rows.read_all(args.out / "rows").values()))
    for row in table:  # one without tokens must not show an earlier metric's figures as this one's
        for column in (c for metric in _stale(row, metrics).values() for c in metric.columns):
            row.figures.pop(column, None)
    if not table or table[0].method["draft"] != "none" or "distance" not in table[0].figures:
        return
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
    grid = _grid(args, available, trees)
    sweep = _Sweep(args, available, [entry.prompt for entry in entries])
    hashes = sorted(map(str, fingerprints.of_files(references)))
    contents = runs.digest(hashes) if references else None
    metrics = sweep_metrics.choose(args, model, references, contents, sweep.reference_tokens)

    settings = {"command": "sweep"} | identity.of_model(args, model)
    settings |= identity.of_sampling(available.sampling, model)
    settings |= {flag: getattr(args, flag) for flag in ("count", "seed", "batch_size")}
    settings |= {"device": model.device.type, "prompts": runs.digest(sweep.prompts)}
    settings |= {"choice": "first" if first else None, "reference": contents}
    settings["negative_prompt"] = sweep.negative

    def upgrade(old: runs.Settings) -> runs.Settings:
        keys = {name: metric.key for name, metric in metrics.items()}
        return format1.sweep(old, settings, available, args, references, keys)

    # Real images may replace plain sampling as the reference, but not one another once used.
    used = recorded.get("reference") and (args.out / "rows/reference.safetensors").exists()
    with runs.claim(args.out, settings, _OUTPUTS, upgrade, () if used else ["reference"]):
        failed = sweep.fill(grid, metrics)
        with runs.lock(args.out):
            _report(args, metrics)
    runs.wait_for_the_others()
    if failed:
        raise ValueError(f"{failed} of the rows failed, as listed above")
