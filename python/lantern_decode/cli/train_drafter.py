"""Train an EAGLE drafter from images or from the model's own samples. Resumes if it was stopped."""

import dataclasses
import datetime
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..decoder import Decoder
from ..io import runs
from ..models.base import ImageModel
from ..training import token_set
from ..training.labelling import label_images
from ..training.trainer import Recipe, Trainer
from . import options

_OUTPUTS = ("*.safetensors", "*.bin", "config.json", "resume.pt", "history.jsonl", "tokens")


def add_arguments(parser: ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", type=Path, metavar="DIR", help="with labels or captions")
    source.add_argument("--samples", type=options.positive, help="how many the model should draw")
    options.add_prompts(parser, required=False)
    add("--out", type=Path, required=True, metavar="DIR", help="pass this as --drafter afterwards")
    add("--epochs", type=options.positive, default=20, help="default: 20")
    add("--batch-size", type=options.positive, default=16, help="for each process (default: 16)")
    add("--lr", type=float, default=1e-4, help="default: 1e-4; a small model wants more")
    add("--warmup", type=int, default=2000, help="steps, up to a tenth of the run (default: 2000)")
    add("--noise", type=float, default=0.2, help="width of the noise on states (default: 0.2)")
    add("--save-seconds", type=float, default=300, help="between resume points (default: 300)")
    options.add_model(parser)
    options.add_sampling(parser)


def _source(args: Namespace, model: ImageModel) -> tuple[token_set.Source, int, dict[str, Any]]:
    """Where the tokens come from, how many images there are, and what identifies them."""
    if args.images:
        if args.label or args.prompt or args.prompts:
            raise ValueError("labels and prompts are for --samples; --images brings its own")
        examples = label_images(args.images, model)
        names = [(path.relative_to(args.images).as_posix(), prompt) for path, prompt in examples]
        source = token_set.from_images(model, examples, args.batch_size)
        return source, len(examples), {"images": runs.digest(names)}
    prompts, sampling = options.read_prompts(args, model), options.sampling(args, model)
    # Speculation trades arithmetic for steps, and a large batch has no arithmetic to spare.
    decoder = Decoder(model, draft="none", **sampling)
    source = token_set.from_samples(decoder, prompts, args.seed, 4 * args.batch_size)
    return (
        source,
        args.samples,
        {"samples": args.samples, "prompts": runs.digest(prompts)} | sampling,
    )


def run(args: Namespace) -> None:
    if not (0 < args.lr < math.inf and 0 <= args.noise < math.inf and args.warmup >= 0):
        raise ValueError("--lr must be above 0, and --noise and --warmup at least 0")
    recipe = Recipe(args.epochs, args.batch_size, args.lr, args.warmup, args.noise, args.seed)
    model = options.model(args, pixels=bool(args.images))
    source, count, data = _source(args, model)
    rank, size = runs.rank_and_size()
    settings = options.identity(model) | data | dataclasses.asdict(recipe) | {"processes": size}
    runs.claim(args.out, "train-drafter", settings, _OUTPUTS)

    token_set.write(args.out / "tokens", count, source)
    del source  # and the decoder's cache with it
    if size > 1:
        backend = "nccl" if model.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(hours=6))  # shards take long
        dist.barrier()
    try:
        trainer = Trainer(model, *token_set.read(args.out / "tokens", count), recipe, args.out)
        trainer.run(args.save_seconds)
    finally:
        if size > 1:
            dist.destroy_process_group()
    if rank == 0:
        print(f"the drafter in {args.out} has a held-out top-3 accuracy of {trainer.best:.3f}")
