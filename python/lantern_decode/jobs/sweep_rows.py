"""Draws and measures a sweep's rows, and reports them."""

import dataclasses
import logging
from pathlib import Path

from torch import Tensor

from ..decoder import Decoder
from ..engine.request import Request
from ..evaluation import charts, quality, report, rows, sheet, timing
from ..evaluation.ambiguity import top_probabilities
from ..evaluation.quality import Metric
from ..evaluation.rows import Row
from ..io import files, runs
from ..method import Method, Own
from .model_files import RunModel
from .plan import Plan
from .progress import ImageCounter, Report

_log = logging.getLogger(__name__)
_PLAIN = Method("none")


def _tokens_of(row: Path) -> Path:
    return row.with_suffix(".safetensors")


class Rows:
    """The folder rows/, where each row is a JSON file of figures beside a file of its tokens."""

    def __init__(
        self,
        folder: Path,
        source: RunModel,
        plan: Plan,
        batch_size: int,
        measures: dict[str, Metric],
        progress: Report,
    ) -> None:
        self.folder = folder
        self.source = source
        self.model = source.loaded
        self.plan = plan
        self.batch_size = batch_size
        self.measures = measures
        self.progress = progress
        self.requests = [plan.request(index) for index in range(len(plan))]
        self.prompts = [entry.prompt for entry in plan.entries]
        plain = Method(source.pinned.get("plain_draft", "none"), nodes=1)
        self.baseline = Decoder(self.model, method=plain)

    def _resolved(self, method: Method) -> Method:
        if method.k is None:
            method = dataclasses.replace(method, k=self.source.pinned.get("k", {}).get(method.rule))
        return method.resolved(self.model, min(self.batch_size, len(self.requests)))

    def _decoder(self, method: Method) -> Decoder:
        if method == _PLAIN:
            return self.baseline
        network = self.source.drafter if method.drafter else None
        return Decoder(self.model, network, method=method)

    def check(self, methods: list[Method]) -> None:
        """A user's own draft or rule that cannot run should not wait for its row."""
        for method in methods:
            if isinstance(method.draft, Own) or isinstance(method.rule, Own):
                self._decoder(self._resolved(method))

    def _draw(
        self, decoder: Decoder, requests: list[Request], name: str, path: Path
    ) -> timing.Drawn:
        rival = None if decoder is self.baseline else self.baseline
        counter = ImageCounter(self.progress, name, len(requests), self.model.length)
        drawn = timing.draw(self.model, decoder, requests, 0, self.batch_size, rival, counter)
        files.write_tensors(path, {"tokens": drawn.tokens})
        return drawn

    def reference_tokens(self) -> Tensor:
        """From other seeds than the rows', so that plain against plain shows the noise."""
        path = self.folder / "reference-tokens.safetensors"
        if not path.exists():
            first = self.plan.seed + len(self.requests)
            requests = [dataclasses.replace(x, seed=first + i) for i, x in enumerate(self.requests)]
            self._draw(self.baseline, requests, "the reference", path)
        return runs.read_back(path)["tokens"]

    def _new_row(self, method: Method, task: str, path: Path) -> Row:
        decoder = self._decoder(method)
        drawn = self._draw(decoder, self.requests, task, _tokens_of(path))
        if method == _PLAIN:
            scale = self.plan.defaults["cfg_scale"]
            top = top_probabilities(self.model, self.requests[:64], drawn.tokens[:64], scale)
            charts.ambiguity(self.folder.parent / "ambiguity.png", top)
        row = Row(method.stored(), drawn.figures(), {}, drawn.by_depth(), drawn.by_cell())
        timed = row.method["nodes"] == "auto"
        if timed and (choice := decoder.calibrate(self.requests[: self.batch_size])):
            row.nodes_chosen = choice.nodes
            row.drafter_used = choice.network
        files.write_json(path, row.stored())
        return row

    def _stale(self, row: Row) -> dict[str, Metric]:
        return {name: x for name, x in self.measures.items() if row.metrics.get(name) != x.key}

    def _needs_drawing(self, row: Row | None, path: Path) -> bool:
        return row is None or (bool(self._stale(row)) and not _tokens_of(path).exists())

    def _measure(self, row: Row, path: Path) -> None:
        if stale := self._stale(row):
            pictures = quality.pictures_of(self.model, runs.read_back(_tokens_of(path))["tokens"])
            row.figures |= quality.measure(list(stale.values()), pictures, self.prompts)
            row.metrics |= {name: metric.key for name, metric in stale.items()}
            files.write_json(path, row.stored())

    def _place(self, grid: list[Method], earlier: dict[Path, Row]) -> dict[Path, Method]:
        """The file of each method in `grid`, then the other rows that a new metric can measure."""
        stored = {Method.from_stored(row.method): path for path, row in earlier.items()}
        placed = {}
        for asked in grid:
            method = self._resolved(asked)
            name = f"{report.slug(method.stored())}-{runs.digest(method.stored())[:8]}.json"
            # A row whose size was left to "auto" stands for that request, whatever it took.
            candidates = [method, dataclasses.replace(method, nodes=asked.nodes)]
            path = next((stored[x] for x in candidates if x in stored), self.folder / name)
            placed[path] = method
        others = {path: method for method, path in stored.items() if _tokens_of(path).exists()}
        return placed | {path: method for path, method in others.items() if path not in placed}

    def fill(self, grid: list[Method]) -> dict[str, str]:
        """Completes this process's share of the rows. Returns why any of them failed."""
        self.folder.mkdir(exist_ok=True)
        earlier = rows.read_all(self.folder)
        placed = self._place(grid, earlier)
        new = [path for path in placed if self._needs_drawing(earlier.get(path), path)]
        rank, size = runs.rank_and_size()
        if rank == 0:
            there = len(earlier.keys() - new)
            count = f"{len(self.requests):,}"
            _log.info(
                "%s rows to run, of %s images each; %s are already there", len(new), count, there
            )
        failed = {}
        for path, method in list(placed.items())[rank::size]:
            name = report.name(method.stored())
            try:
                row = earlier.get(path)
                if row is None or path in new:
                    row = self._new_row(method, f"{new.index(path) + 1}/{len(new)} {name}", path)
                self._measure(row, path)
            except timing.Fault as fault:
                if method == _PLAIN:
                    raise
                failed[name] = str(fault)
                _log.error("row %s: %s", name, fault)
        return failed

    def report(self, distance: str) -> tuple[list[Row], str]:
        """Writes the table and charts of the rows that are there. Returns those, and the table."""
        found = rows.read_all(self.folder)
        table = report.in_order(list(found.values()))
        for row in table:  # one without tokens must not show an earlier metric's figures
            for metric in self._stale(row).values():
                for column in metric.columns:
                    row.figures.pop(column, None)
        if not table or table[0].method["draft"] != "none" or "distance" not in table[0].figures:
            return table, ""
        out = self.folder.parent
        text = report.table(table, distance)
        files.write_text(out / "sweep.md", text)
        report.write_csv(out / "sweep.csv", table)
        charts.trade_off(out / "sweep.png", table, distance)
        charts.acceptance(out / "acceptance.png", table)
        paths = {id(row): _tokens_of(path) for path, row in found.items()}
        ordered = [paths[id(row)] for row in table]
        tokens = [runs.read_back(path)["tokens"] if path.exists() else None for path in ordered]
        sheet.of_sweep(out / "sheet.png", self.model, self.prompts, table, tokens)
        return table, text
