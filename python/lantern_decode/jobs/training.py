"""Training a drafter into a folder, in a run that can resume."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..decoder import Decoder
from ..engine.guard import check_kernels
from ..engine.memory import batch_shows, default_batch_size
from ..errors import BadValue
from ..io import fingerprints, runs
from ..method import Method
from ..models.base import ImageModel
from ..training import token_set
from ..training.labelling import label_images
from ..training.trainer import Recipe, Trainer
from . import limits, migrations
from .model_files import Model, ModelFiles, RunModel, as_files
from .plan import Plan, Prompts, Sampling, entries_for, open_prompts, warn_of_cut_captions
from .progress import Progress, Report, silent
from .run_folder import RunFolder, Settings, process_group

_TRAINED = ("*.safetensors", "*.bin", "config.json", "resume.pt", "history.jsonl")
_OUTPUTS = (*_TRAINED, "tokens/*")
_MOST_SAMPLED_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """A folder of images with labels or captions, with their column and encoding if need be."""

    path: str | os.PathLike[str]
    column: str | None = None
    encoding: str | None = None


class Trained(NamedTuple):
    """What a finished training gives. The drafter itself is in its folder."""

    top3: float  # the held-out top-3 accuracy of the drafter that was kept
    skipped: int  # images of this process's share that could not be read or drawn


def train_drafter(
    model: Model,
    out: str | os.PathLike[str],
    *,
    images: ImageFiles | str | os.PathLike[str] | None = None,
    samples: int | None = None,
    prompts: Prompts = None,
    sampling: Sampling | None = None,
    sample_batch_size: int | None = None,
    recipe: Recipe | None = None,
    seed: int = 0,
    save_seconds: float = 300,
    progress: Report = silent,
) -> Trained:
    """Trains an EAGLE drafter, which `load_drafter(out, model)` loads. The same call resumes.

    Args:
        model: a name that `load_model` takes, or `ModelFiles`.
        images: a folder to train on. Give this or `samples`.
        samples: how many images the model should draw to train on, spread evenly over `prompts`,
            which are as in `generate`.
        sample_batch_size: samples in progress at once. The default is what fits, up to 64.
        save_seconds: the time between resume points.
        progress: called with a `Progress` after each shard of tokens and each training step.
    """
    recipe = recipe or Recipe()
    _check(images is not None, samples, prompts, recipe)
    limits.check("--seed", seed, limits.SEED, -limits.SEED)
    limits.check("--sample-batch-size", sample_batch_size, limits.BATCH_SIZE)
    files = as_files(model)
    opened = open_prompts(prompts)
    run = RunFolder(out, "train-drafter", _OUTPUTS)
    if not run.recorded:
        _check_apart(run.path, files)
    migrations.translate(run, files)
    source = RunModel(files, run.recorded, pixels=images is not None)

    if images is not None:
        images = images if isinstance(images, ImageFiles) else ImageFiles(images)
        examples = _examples(run, source, images)
        count = len(examples)
        if count < 2:
            raise BadValue(f"training needs at least 2 images, and {images.path} has one")
        paths, labels = zip(*examples, strict=True)
        settings: Settings = {"images": runs.digest([fingerprints.of_files(paths), labels])}
    else:
        assert samples is not None
        count = samples
        entries = entries_for(source.outline, opened, run.pinned)
        migrations.finish_samples(run, source, entries)
        plan = Plan(source.outline, entries, count, seed, sampling or Sampling(), run.pinned)
        plan.check(begun=bool(run.recorded))
        settings = {"samples": count} | plan.settings()
    training = dataclasses.asdict(recipe) | {"processes": runs.rank_and_size()[1]}
    settings |= training | {"seed": seed}
    free = ["sample_batch_size"]
    # Tokens are expensive, so they outlive a recipe that fails before it has saved anything.
    if not any(runs.written(run.path, _TRAINED)):
        free += [*training] if samples else [*training, "seed"]
    run.check(source.outlined() | settings, free)
    run.check(source.fingerprints)

    loaded = source.loaded
    check_kernels(loaded)
    settings = source.settings() | settings
    if images is not None:
        tokens_of = token_set.from_images(loaded, examples, recipe.batch_size)
    else:
        at_once = sample_batch_size or run.recorded.get("sample_batch_size")
        at_once = at_once or default_batch_size(loaded, _MOST_SAMPLED_AT_ONCE)
        settings["sample_batch_size"] = at_once if batch_shows(loaded) else None
        # Speculation trades arithmetic for steps, and a large batch has no arithmetic to spare.
        plain = Method(run.pinned.get("plain_draft", "none"), nodes=1)
        tokens_of = token_set.from_samples(Decoder(loaded, method=plain), plan.request, at_once)

    def shard_done(done: int, total: int) -> None:
        progress(Progress("tokens", done, total, "images"))

    with run.claim(settings, free):
        if runs.rank_and_size()[0] == 0 and samples:
            plan.announce()
        elif runs.rank_and_size()[0] == 0:
            warn_of_cut_captions(source.outline, labels)
        skipped = token_set.write(run.path / "tokens", count, tokens_of, shard_done)
        del tokens_of  # and the decoder's cache with it
        top3 = _train(run.path, loaded, count, recipe, seed, save_seconds, progress)
    return Trained(top3, skipped)


def _check(from_images: bool, samples: int | None, prompts: Prompts, recipe: Recipe) -> None:
    if from_images == (samples is not None):
        raise BadValue("give either --images or --samples")
    if from_images and prompts is not None:
        raise BadValue("labels and prompts are for --samples; --images brings its own")
    limits.check("--samples", samples, limits.IMAGES, 2)  # one is held out
    limits.check("--epochs", recipe.epochs, limits.EPOCHS)
    limits.check("--batch-size", recipe.batch_size, limits.BATCH_SIZE)
    if runs.rank_and_size()[1] > 1 and "MASTER_ADDR" not in os.environ:
        raise BadValue("RANK and WORLD_SIZE are set without MASTER_ADDR; use torchrun")


def _check_apart(out: Path, files: ModelFiles) -> None:
    """A drafter's config.json and weights would be read as the model's, or take its name."""
    for name in filter(None, (files.name, files.tokenizer)):
        path = Path(os.path.expanduser(name))
        folders = (path.parent, path.resolve().parent) if path.is_file() else (path,)
        if out.resolve() in (folder.resolve() for folder in folders):
            raise BadValue(
                f"a drafter's files in {out} would be taken for part of {name}; choose another "
                f"--out, such as {out / 'drafter'}"
            )


def _examples(run: RunFolder, source: RunModel, images: ImageFiles) -> list[tuple[Path, int | str]]:
    folder = Path(os.path.expanduser(images.path))

    def labelled() -> list[tuple[Path, int | str]]:
        return label_images(folder, source.outline, images.encoding, column=images.column)

    migrations.finish_images(run, source, folder, labelled)
    return [(folder / name, label) for name, label in run.pinned.get("images", ())] or labelled()


def _train(
    folder: Path,
    model: ImageModel,
    count: int,
    recipe: Recipe,
    seed: int,
    save_seconds: float,
    progress: Report,
) -> float:
    def step_done(done: int, total: int, note: str) -> None:
        progress(Progress("training", done, total, "steps", note))

    shared = runs.rank_and_size()[1] > 1
    on_gpu = model.device.type == "cuda"
    with (
        process_group("nccl" if on_gpu else "gloo") if shared else contextlib.nullcontext(),
        torch.random.fork_rng([model.device] if on_gpu else []),  # the caller's is left alone
        torch.enable_grad(),
    ):
        if shared:
            dist.barrier()  # every shard is written
        prompts, tokens = token_set.read(folder / "tokens", count)
        trainer = Trainer(model, prompts, tokens, recipe, seed, folder)
        trainer.run(save_seconds, step_done)
        if shared:
            dist.barrier()  # an exit with an error would have torchrun stop the one that saves
    return trainer.best
