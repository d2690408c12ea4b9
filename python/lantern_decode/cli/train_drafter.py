"""Train an EAGLE drafter from images or from the model's own samples. Resumes if it was stopped."""

import dataclasses
import datetime
import math
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ..decoder import Decoder
from ..io import fingerprints, prompts, runs
from ..models.base import ImageModel
from ..training import token_set
from ..training.labelling import label_images
from ..training.trainer import Recipe, Trainer
from . import check, format1, identity, options

_TRAINED = ("*.safetensors", "*.bin", "config.json", "resume.pt", "history.jsonl")
_OUTPUTS = (*_TRAINED, "tokens/*")


def add_arguments(parser: ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", type=Path, metavar="DIR", help="with labels or captions")
    source.add_argument("--samples", type=options.positive, help="how many the model should draw")
    options.add_prompts(parser, negative=False)
    add("--out", type=Path, required=True, metavar="DIR", help="pass this as --drafter afterwards")
    add("--epochs", type=options.positive, default=20, help="default: 20")
    add("--batch-size", type=options.positive, default=16, help="for each process (default: 16)")
    add("--lr", type=float, default=1e-4, help="default: 1e-4; a small model wants more")
    add("--warmup", type=int, default=2000, help="steps, up to a tenth of the run (default: 2000)")
    add("--noise", type=float, default=0.2, help="width of the noise on states (default: 0.2)")
    add("--save-seconds", type=float, default=300, help="between resume points (default: 300)")
    options.add_model(parser)
    options.add_sampling(parser)


class _Data(NamedTuple):
    source: token_set.Source
    images: int
    settings: runs.Settings
    listed: list[Any]  # what a folder of format 1 knew them by


def _from_images(args: Namespace, model: ImageModel, old: bool) -> _Data:
    examples = label_images(args.images, model, args.encoding, format1=old)
    paths, labels = zip(*examples, strict=True)
    contents = runs.digest([fingerprints.of_files(paths), labels])
    names = [(path.relative_to(args.images).as_posix(), label) for path, label in examples]
    source = token_set.from_images(model, examples, args.batch_size)
    return _Data(source, len(examples), {"images": contents}, names)


def _from_samples(args: Namespace, model: ImageModel, listed: list[int | str], old: bool) -> _Data:
    chosen = (prompts.cycle if old else prompts.spread)(listed, args.samples)
    sampling = options.sampling(args, model)
    check.before_generating(model, pools=False)
    # Speculation trades arithmetic for steps, and a large batch has no arithmetic to spare.
    decoder = Decoder(model, draft="none", **sampling)
    source = token_set.from_samples(decoder, chosen, args.seed, 4 * args.batch_size)
    settings = {"samples": args.samples, "prompts": runs.digest(chosen)}
    settings |= identity.of_sampling(sampling, model)
    return _Data(source, args.samples, settings, listed)


def _train(args: Namespace, model: ImageModel, count: int, recipe: Recipe) -> float:
    size = runs.rank_and_size()[1]
    if size > 1:
        backend = "nccl" if model.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(hours=6))  # shards take long
        dist.barrier()
    try:
        trainer = Trainer(model, *token_set.read(args.out / "tokens", count), recipe, args.out)
        trainer.run(args.save_seconds)
        if size > 1:
            dist.barrier()  # an exit with an error would have torchrun stop the one that saves
    finally:
        if size > 1:
            dist.destroy_process_group()
    return trainer.best


def run(args: Namespace) -> None:
    if not (0 < args.lr < math.inf and 0 <= args.noise < math.inf and args.warmup >= 0):
        raise ValueError("--lr must be above 0, and --noise and --warmup at least 0")
    if args.samples == 1:
        raise ValueError("--samples must be at least 2, since some are held out")
    if args.images and (args.label or args.prompt or args.prompts):
        raise ValueError("labels and prompts are for --samples; --images brings its own")
    rank, size = runs.rank_and_size()
    if size > 1 and "MASTER_ADDR" not in os.environ:
        raise ValueError("RANK and WORLD_SIZE are set without MASTER_ADDR; use torchrun")
    recipe = Recipe(args.epochs, args.batch_size, args.lr, args.warmup, args.noise, args.seed)
    model, entries = options.load(args, pixels=bool(args.images))
    listed = [entry.prompt for entry in entries]
    old = format1.chose_from_the_first(runs.recorded(args.out, _OUTPUTS))
    data = (
        _from_images(args, model, old) if args.images else _from_samples(args, model, listed, old)
    )
    count, listed = data.images, data.listed

    training = dataclasses.asdict(recipe) | {"processes": size}
    settings = {"command": "train-drafter"} | identity.of_model(
        args, model, pixels=bool(args.images)
    )
    settings |= data.settings | {"choice": "first" if old else None} | training
    # Tokens are costly, so they outlive a recipe that fails before it has saved anything.
    trained = any(runs.written(args.out, _TRAINED))
    unused = [] if trained else [key for key in training if args.images or key != "seed"]

    def upgrade(recorded: runs.Settings) -> runs.Settings:
        return format1.train_drafter(recorded, settings, model, args.out, listed)

    with runs.claim(args.out, settings, _OUTPUTS, upgrade, unused):
        skipped = token_set.write(args.out / "tokens", count, data.source)
        del data  # and the decoder's cache with it
        best = _train(args, model, count, recipe)
    if rank == 0:
        print(f"the drafter in {args.out} has a held-out top-3 accuracy of {best:.3f}")
    if skipped and args.samples:
        raise ValueError(f"it was trained without {skipped} failed samples")
