"""Generating images into a folder, in a run that can resume."""

import dataclasses
import logging
import os
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder
from ..engine.memory import batch_shows, default_batch_size
from ..errors import BadValue
from ..io import runs
from ..io.prompts import Entry, one_caption_an_image
from ..method import Method, Own
from . import image_folder, limits, migrations
from .layouts import LAYOUTS, Flat
from .model_files import Model, RunModel, as_files
from .plan import Plan, Prompts, Sampling, entries_for, open_prompts
from .progress import ImageCounter, Report, silent
from .run_folder import RunFolder, Settings, lock, wait_for_the_others

_log = logging.getLogger(__name__)


class Generated(NamedTuple):
    """What this process did. Under torchrun each process has its own share of the images."""

    new: int
    earlier: int  # images that were already in the folder
    failed: dict[int, str]  # the reason, by the image's index
    tokens_a_step: float | None  # over the new images
    seconds: float
    npz: Path | None = None  # in the process that wrote it


def generate(
    model: Model,
    prompts: Prompts,
    out: str | os.PathLike[str],
    *,
    method: Method | None = None,
    drafter: str | Path | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    count: int | None = None,
    per_prompt: int | None = None,
    layout: str | None = None,
    batch_size: int | None = None,
    npz: bool = False,
    npz_size: int | None = None,
    progress: Report = silent,
) -> Generated:
    """Writes a PNG for each image, and results.jsonl. The same call resumes a run that stopped.

    A setting of None is as the folder recorded it, or else takes its default. An image that fails
    is logged and returned in `failed`, and the others go on.

    Args:
        model: a name that `load_model` takes, or `ModelFiles`.
        prompts: labels, captions or `Request`s; a `Path` or a `PromptFile`; or None, which is
            every class.
        method: the draft and the rule. Your own come from `load_own`.
        drafter: a name that `load_drafter` takes.
        seed: image i has this seed plus i, unless its prompt has a seed of its own.
        count: the number of images, spread evenly over the prompts.
        per_prompt: the number of images of each prompt. Raising it keeps those that are there.
        layout: "geneval" or "dpg", for the files that the benchmark's evaluator reads.
        npz, npz_size: also write samples.npz, with its images resized to this square if given.
        progress: called with a `Progress` after each step.
    """
    limits.check("--seed", seed, limits.SEED, -limits.SEED)
    limits.check("--batch-size", batch_size, limits.BATCH_SIZE)
    limits.check("--npz-size", npz_size, limits.PIXELS)
    _check_numbers(count, per_prompt, layout)
    files = as_files(model)
    opened = open_prompts(prompts)
    outputs = (image_folder.RESULTS, image_folder.NPZ, *LAYOUTS[layout].outputs)
    run = RunFolder(out, "generate", outputs)
    migrations.translate(run, files)
    run.check({"layout": layout})
    method = _choose_method(method or Method(), drafter, run.recorded)

    # What the model's outline can refuse.
    source = RunModel(files, run.recorded, method.drafter)
    if (npz_size or layout == "dpg") and len(set(source.outline.grid_size)) > 1:
        flag = "--npz-size" if npz_size else "--layout dpg"
        raise BadValue(f"{flag} is for square images, and this grid is oblong")
    method.resolved(source.outline, 1)  # refuses more neighbors than there are codes
    entries = entries_for(source.outline, opened, run.pinned)
    images = _arrange(run, entries, count, per_prompt, layout)
    total = count or len(images.entries) * images.per_prompt
    limits.check("the number of images", total, limits.IMAGES)
    plan = Plan(source.outline, images.entries, total, seed, sampling or Sampling(), run.pinned)
    plan.check(begun=bool(run.recorded))
    settings = plan.settings(count or len(images.entries)) | images.settings()
    migrations.finish_generate(run, source)
    run.check(source.outlined() | settings | _known_early(method))

    # What its files can.
    method = dataclasses.replace(method, drafter=source.drafter_fingerprint)
    run.check(source.fingerprints)

    loaded = source.loaded
    batch_size = batch_size or run.recorded.get("batch_size") or default_batch_size(loaded)
    method = method.resolved(loaded, min(batch_size, total))
    decoder = Decoder(loaded, source.drafter, method=method)
    settings = source.settings() | settings | method.recorded(loaded).stored()
    settings["batch_size"] = batch_size if batch_shows(loaded) else None
    settings["per_prompt"] = images.per_prompt if images.per_prompt > 1 else None
    free = ["batch_size", "per_prompt"]
    # A run that begins or goes on where no size shows in an image is not bound to one.
    if "auto" in (settings["nodes"], run.recorded.get("nodes")):
        free += ["nodes", "drafter"]

    with run.claim(settings, free):
        if runs.rank_and_size()[0] == 0:
            plan.announce()
        report = _draw(decoder, method, plan, images, batch_size, progress)
        done = image_folder.tidy(images, total)
        with lock(run.path):
            images.restore()
        if done.all() and (npz or npz_size):  # under torchrun, in the last to finish
            height, width = (npz_size, npz_size) if npz_size else loaded.image_size()
            report = report._replace(npz=image_folder.write_npz(images, total, height, width))
    wait_for_the_others()
    return report


def _check_numbers(count: int | None, per_prompt: int | None, layout: str | None) -> None:
    limits.check("--count", count, limits.IMAGES)
    limits.check("--per-prompt", per_prompt, limits.IMAGES)
    if layout not in LAYOUTS:
        raise BadValue(f"--layout must be geneval or dpg, not {layout!r}")
    if count and (per_prompt or layout):
        other = "--per-prompt" if per_prompt else "--layout"
        raise BadValue(f"--count and {other} both set the number of images; give one of them")


def _choose_method(asked: Method, drafter: str | Path | None, recorded: Settings) -> Method:
    """Checked, with the drafter under the name that loads it."""
    if drafter is not None:
        asked = dataclasses.replace(asked, drafter=str(drafter))
    method = asked.resuming(Method.from_stored(recorded)) if recorded else asked.checked()
    # A record holds only fingerprints, so files and code always come from the caller.
    method = dataclasses.replace(
        method,
        drafter=method.drafter and asked.drafter,
        rule=asked.rule if isinstance(method.rule, Own) else method.rule,
    ).checked()
    method.stored()  # refuses a draft or a rule that has no name
    if asked.drafter and not method.drafter:
        warnings.warn(f"--drafter has no effect under the draft {method.draft_name}", stacklevel=3)
    if asked.rule != "exact" and method.nodes == 1:
        warnings.warn("--rule has no effect at 1 node, where there are no drafts", stacklevel=3)
    return method


def _arrange(
    run: RunFolder,
    entries: list[Entry],
    count: int | None,
    per_prompt: int | None,
    layout: str | None,
) -> Flat:
    if count:
        run.check({"per_prompt": None})
        return Flat(run.path, one_caption_an_image(entries), 1)
    recorded = (run.recorded.get("per_prompt") or 1) if run.recorded else None
    per_prompt = per_prompt or recorded or LAYOUTS[layout].per_prompt
    if recorded and per_prompt < recorded:
        raise BadValue(
            f"{run.path} is a run of {recorded} images a prompt; --per-prompt can only be raised"
        )
    images = LAYOUTS[layout](run.path, entries, per_prompt)
    if recorded and per_prompt > recorded:
        run.before_change.append(lambda: _remove_gathered(images))
    return images


def _known_early(method: Method) -> Settings:
    """The settings of a checked method that no model or device can change."""
    if method.kind.shares_noise:
        return {"rule": "exact", "draft": "recall"}
    fields = method.stored()
    return {k: v for k, v in fields.items() if v not in (None, "auto") and k != "drafter"}


def _remove_gathered(images: Flat) -> None:
    """An evaluator must not find files that hold fewer samples than the run now has."""
    for path in (images.folder / image_folder.NPZ, *images.gathered()):
        path.unlink(missing_ok=True)


def _log_size(decoder: Decoder, method: Method, plan: Plan, first: list[int]) -> None:
    """Where timing chooses the size, this is when it does."""
    if method.draft != "recall" or method.nodes is not None:
        return
    try:
        choice = decoder.calibrate(map(plan.request, first))
    except BadValue:  # that image will be reported with the others
        return
    if choice and runs.rank_and_size()[0] == 0:
        gain = f"{choice.tokens_a_step:.1f} tokens a step, {choice.gain:.2f} times as fast as"
        why = f"expect {gain} plain decoding" if choice.nodes > 1 else "no draft is faster here"
        alone = ", without the drafter" if method.drafter and not choice.network else ""
        _log.info("--nodes auto chose %s%s: %s", choice.nodes, alone, why)


def _draw(
    decoder: Decoder, method: Method, plan: Plan, images: Flat, batch_size: int, progress: Report
) -> Generated:
    """Makes this process's share of the images that the folder lacks."""
    rank, size = runs.rank_and_size()
    share = np.arange(rank, len(plan), size)
    pending = share[~image_folder.tidy(images, len(plan))[share]].tolist()
    earlier = len(share) - len(pending)
    if not pending:
        return Generated(0, earlier, {}, None, 0.0)
    _log_size(decoder, method, plan, pending[:batch_size])

    length = plan.model.length
    counter = ImageCounter(progress, "generating", len(share), length, earlier)
    failed = {}
    steps = 0
    began = time.perf_counter()
    for result in decoder.stream(
        map(plan.request, pending), batch_size=batch_size, progress=counter
    ):
        index = pending[result.index]
        if result.error is None:
            image_folder.add(images, index, plan.entries[index], plan.request(index), result)
            steps += result.steps
        else:
            failed[index] = result.error
            _log.error("image %s failed: %s", index, result.error)
    new = len(pending) - len(failed)
    rate = new * length / steps if new else None
    return Generated(new, earlier, failed, rate, time.perf_counter() - began)
