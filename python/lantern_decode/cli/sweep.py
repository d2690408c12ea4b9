"""Measure speed against quality over a grid of drafts and rules. Resumes if it was stopped."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .. import jobs
from ..errors import BadValue
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR")
    add("--count", type=int, default=500, help="images a row (default: 500)")
    add("--batch-size", type=int, help="default: 8, or fewer if the device's memory needs it")
    options.add_prompts(parser)
    options.add_method(parser, several=True)
    add = parser.add_argument_group("metrics").add_argument
    add("--reference", type=Path, help="a folder or npz of real images (default: plain sampling)")
    add("--features", default=jobs.Metrics.features, help="a vision model, or inception for FID")
    add("--feature-size", type=int, help="pixels that it sees (default: its own)")
    add("--clip", default=jobs.Metrics.clip, help="scores captions; none turns it off")
    about = "your own function of images and prompts, which gives a number an image"
    add("--score", nargs="+", action="extend", default=[], metavar="FILE.py:NAME", help=about)
    options.add_model(parser)
    options.add_sampling(parser)


def run(args: Namespace) -> None:
    grid = {
        name: [options.method_argument(name, value) for value in getattr(args, name) or ()]
        for name in options.METHOD
    }
    clip = None if args.clip == "none" else args.clip
    scores = [jobs.load_own(given) for given in args.score]
    done = jobs.sweep(
        options.model(args),
        options.prompts(args),
        args.out,
        grid=grid,
        metrics=jobs.Metrics(args.reference, args.features, args.feature_size, clip, scores),
        sampling=options.sampling(args),
        progress=args.progress,
        **{name: getattr(args, name) for name in ("drafter", "seed", "count", "batch_size")},
    )
    print(done.table, end="")
    if done.failed:
        raise BadValue(f"{len(done.failed)} of the rows failed, as listed above")
