"""Train an EAGLE drafter from images or from the model's own samples. Resumes if it was stopped."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .. import jobs
from ..errors import BadValue
from ..io.runs import rank_and_size
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--images", type=Path, metavar="DIR", help="with labels or captions")
    add("--samples", type=int, help="how many the model should draw")
    options.add_prompts(parser, negative=False)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="pass this as --drafter afterwards")
    add("--epochs", type=int, help="default: 20")
    add("--batch-size", type=int, help="of training, for each process (default: 16)")
    add("--sample-batch-size", type=int, help="of drawing (default: what fits, up to 64)")
    add("--lr", type=float, help="default: 1e-4; a small model wants more")
    add("--warmup", type=int, help="steps, up to a tenth of the run (default: 2000)")
    add("--noise", type=float, help="width of the noise on states (default: 0.2)")
    add("--save-seconds", type=float, default=300, help="between resume points (default: 300)")
    parser.set_defaults(**vars(jobs.Recipe()))
    options.add_model(parser)
    options.add_sampling(parser)


def run(args: Namespace) -> None:
    names = ("samples", "sample_batch_size", "seed", "save_seconds", "progress")
    done = jobs.train_drafter(
        options.model(args),
        args.out,
        images=args.images and jobs.ImageFiles(args.images, args.column, args.encoding),
        prompts=options.prompts(args),
        sampling=options.sampling(args),
        recipe=jobs.Recipe(args.epochs, args.batch_size, args.lr, args.warmup, args.noise),
        **{name: getattr(args, name) for name in names},
    )
    if rank_and_size()[0] == 0:
        print(f"the drafter in {args.out} has a held-out top-3 accuracy of {done.top3:.3f}")
    if done.skipped and args.samples:
        raise BadValue(f"it was trained without {done.skipped} failed samples")
