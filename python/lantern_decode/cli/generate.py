"""Generate images. Writes a PNG for each and results.jsonl, and resumes if it was stopped."""

import time
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from ..decoder import Decoder
from ..io import image_folder, prompts, runs
from ..io.prompts import Entry
from . import format1, identity, methods, options
from .progress import image_progress


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR")
    add("--count", type=options.positive, help="images, spread evenly (default: one a prompt)")
    add("--batch-size", type=options.positive, default=8, help="default: 8")
    add("--npz", action="store_true", help="also write samples.npz, for the ADM evaluator")
    add("--npz-size", type=options.positive, metavar="PIXELS", help="default: the images' own")
    options.add_prompts(parser)
    methods.add_arguments(parser, several=False)
    options.add_model(parser)
    options.add_sampling(parser)


def _draw(args: Namespace, decoder: Decoder, length: int, entries: list[Entry]) -> None:
    """Makes this process's share of the images that the folder lacks."""
    rank, size = runs.rank_and_size()
    share = np.arange(rank, len(entries), size)
    pending = share[~image_folder.tidy(args.out, len(entries))[share]]
    earlier, steps, began = len(share) - len(pending), 0, time.perf_counter()
    with image_progress(len(share), length, earlier, hidden=rank > 0) as progress:
        for first in range(0, len(pending), args.batch_size):
            indices = pending[first : first + args.batch_size].tolist()
            made = decoder.generate(
                [entries[i].prompt for i in indices],
                seed=[args.seed + i for i in indices],
                batch_size=args.batch_size,
                progress=progress,
            )
            for index, result in zip(indices, made, strict=True):
                image_folder.add(args.out, index, result, entries[index].source_id)
                steps += result.steps
    report = f"{len(pending)} new and {earlier} earlier images in {args.out}"
    if steps:
        rate, seconds = len(pending) * length / steps, time.perf_counter() - began
        report += f": {rate:.2f} tokens a step, {seconds:.1f} s"
    print(f"rank {rank}: {report}" if size > 1 else report)


def run(args: Namespace) -> None:
    if not (args.label or args.prompt or args.prompts or args.count):
        raise ValueError("give --label, --prompt or --prompts, or --count to cover every class")
    tree, recorded = methods.parse_tree(args.tree), runs.recorded(args.out, image_folder.OUTPUTS)
    model, entries = options.load(args)
    if args.count:
        entries = prompts.spread(prompts.one_caption_an_image(entries), args.count)

    available = methods.Methods(args, model)
    flags = {name: getattr(args, name) for name in ("k", "delta", "ratio", "window")}
    method = available.choose(args.draft or recorded.get("draft"), args.rule, tree=tree, **flags)
    decoder = available.decoder(method)
    for flag in methods.unused_flags(args, [method]):
        where = f"under --draft {method.draft} and --rule {method.rule}"
        warnings.warn(f"{flag} has no effect {where}", stacklevel=1)

    settings = {"command": "generate"} | identity.of_model(args, model)
    settings |= identity.of_sampling(available.sampling, model) | method._asdict()
    settings |= {"seed": args.seed, "prompts": runs.digest([entry.prompt for entry in entries])}

    def upgrade(old: runs.Settings) -> runs.Settings:
        return format1.generate(old, settings, available, args.out)

    with runs.claim(args.out, settings, image_folder.OUTPUTS, upgrade):
        _draw(args, decoder, model.length, entries)
        complete = image_folder.tidy(args.out, len(entries)).all()
        if complete and (args.npz or args.npz_size):  # under torchrun, in the last to finish
            side = args.npz_size or model.side()
            print(f"saved {image_folder.write_npz(args.out, len(entries), side)}")
