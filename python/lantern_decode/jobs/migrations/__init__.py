"""Brings a run folder of format 1 or 2 to today's, so that it finishes as it began.

A job calls `translate` before it reads the recorded settings, and its own `finish_` function once
it has read its input. Both change only `run.recorded`; the folder is written when the run is
accepted. What today's code would do in another way is recorded under "pinned":

    ignores_row_settings    a prompt file's seeds and sampling settings are not read
    keeps_outer_spaces      Janus reads a prompt unstripped
    plain_draft             plain decoding is this draft at one node, which shares no noise
    k                       a sweep's default number of neighbors, by rule
    prompts, images         what is drawn, or trained on, where today's choice would differ
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...errors import BadValue
from ...evaluation.quality import Metric
from ...io import fingerprints, runs
from ...io.prompts import Entry, one_caption_an_image, spread
from ...io.text import read_text
from ...method import Method
from ..model_files import ModelFiles, RunModel
from ..run_folder import FORMAT, RunFolder
from ..sweep_metrics import Metrics
from . import format1

_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}

Examples = list[tuple[Path, int | str]]


def _is_old(run: RunFolder) -> bool:
    return run.recorded.get("format", FORMAT) < FORMAT


def translate(run: RunFolder, files: ModelFiles) -> None:
    """All that follows from the record alone."""
    if not _is_old(run):
        return
    old = run.recorded
    if old["format"] == 1:
        format1.translate(run, files)
    pinned: dict[str, Any] = {}
    if "prompts" in old:
        pinned["ignores_row_settings"] = True
    if old["family"] == "Janus":
        pinned["keeps_outer_spaces"] = True
    if run.command == "generate":
        plain = old["draft"] == "none"
        old |= (Method("jacobi", nodes=1) if plain else Method.from_stored(old)).stored()
        old["batch_size"] = 8  # the default then
    elif "prompts" in old:
        pinned["plain_draft"] = "jacobi"
    if old.get("samples"):
        old["sample_batch_size"] = 4 * old["batch_size"]
    old["pinned"] = pinned or None


def finish_generate(run: RunFolder, source: RunModel) -> None:
    if run.recorded.get("format") == 1:
        format1.identify_model(run, source)
        format1.identify_drafter(run, source)


def _pin_prompts(run: RunFolder, entries: Sequence[Entry], today: Sequence[Entry]) -> None:
    """Format 1 took the first prompts. So did the folders of format 2 that began in format 1."""
    old = run.recorded
    if old.pop("choice", None) != "first" or not old.get("prompts"):
        return
    listed = [entry.prompt for entry in entries]
    first = [listed[index % len(listed)] for index in range(len(today))]
    asked = [entry.prompt for entry in today]
    # A training of format 1 knew its prompts as they were given, and the others as chosen.
    known_by = listed if old["format"] == 1 and run.command == "train-drafter" else first
    if old["prompts"] != runs.digest(known_by):
        run.check({"prompts": runs.digest(known_by)})
    old["prompts"] = runs.digest(asked)
    if first != asked:
        old["pinned"]["prompts"] = first


def finish_samples(run: RunFolder, source: RunModel, entries: Sequence[Entry]) -> None:
    if not _is_old(run):
        return
    if run.recorded["format"] == 1:
        format1.identify_model(run, source)
    _pin_prompts(run, entries, spread(entries, run.recorded.get("samples") or 0))


def _by_folders(folder: Path) -> Iterator[Examples]:
    """The images that the old formats read, labelled by their folders at each depth in turn."""
    found = (
        Path(root, name).relative_to(folder)
        for root, _, names in os.walk(folder, followlinks=True)
        for name in names
    )
    paths = sorted(
        path
        for path in found
        if path.suffix.lower() in _SUFFIXES and not any(x.startswith(".") for x in path.parts)
    )
    for depth in range(max((len(path.parts) - 1 for path in paths), default=0)):
        classes = {path: path.parts[depth] for path in paths if len(path.parts) > depth + 1}
        names = sorted(set(classes.values()))
        numbered = all(map(str.isdecimal, names))
        numbers = {name: int(name) if numbered else place for place, name in enumerate(names)}
        labels = {path: numbers[name] for path, name in classes.items()}
        try:
            for path in set(paths) - set(labels):  # outside those folders, a .txt gave the label
                labels[path] = int(read_text((folder / path).with_suffix(".txt")))
        except (OSError, ValueError):
            continue
        yield [(folder / path, labels[path]) for path in paths]


def finish_images(
    run: RunFolder, source: RunModel, folder: Path, labelled: Callable[[], Examples]
) -> None:
    """Finds the labels that the run began with, by trying each way against its digest."""
    if not _is_old(run):
        return
    old = run.recorded
    old.pop("choice", None)
    if old["format"] == 1:
        format1.identify_model(run, source)
    try:
        today = labelled()
    except BadValue:
        today = []

    def ways() -> Iterator[Examples]:
        yield today
        yield [example for example in today if example[0].suffix.lower() in _SUFFIXES]
        yield from _by_folders(folder)

    for examples in filter(None, ways()):
        paths, labels = zip(*examples, strict=True)
        named = [(path.relative_to(folder).as_posix(), label) for path, label in examples]
        contents = runs.digest([fingerprints.of_files(paths), labels])
        if old.get("images") == (runs.digest(named) if old["format"] == 1 else contents):
            old["images"] = contents
            if examples != today:
                old["pinned"] = run.pinned | {"images": named}
            return


def finish_sweep(run: RunFolder, source: RunModel, entries: Sequence[Entry]) -> None:
    if not _is_old(run):
        return
    if run.recorded["format"] == 1:
        format1.identify_model(run, source)
    _pin_prompts(run, entries, spread(one_caption_an_image(entries), run.recorded["count"]))
    most = source.outline.codes - 1
    usual = {"lantern": 1000, "lantern++": 10, "bounded": 1000}
    run.recorded["pinned"]["k"] = {rule: min(k, most) for rule, k in usual.items()}


def finish_rows(
    run: RunFolder,
    source: RunModel,
    metrics: Metrics,
    measures: dict[str, Metric],
    reference: tuple[Sequence[Path], str | None],
    trees: Sequence[Any],
) -> None:
    """`reference` is its files, and the digest of what they hold."""
    if run.recorded.get("format") == 1:
        format1.identify_reference(run, metrics, *reference)
        format1.rewrite_rows(run, source, metrics, measures, trees)
