"""Generate images. Writes a PNG for each and results.jsonl, and resumes if it was stopped."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .. import jobs
from ..errors import BadValue
from ..io.runs import rank_and_size
from ..method import Method
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR")
    add("--count", type=int, help="images, spread evenly (default: one a prompt)")
    add("--per-prompt", type=int, metavar="N", help="images a prompt (default: 1; 4 in a layout)")
    add("--layout", choices=("geneval", "dpg"), help="the files that its evaluator reads")
    add("--batch-size", type=int, help="default: 8, or fewer if the device's memory needs it")
    add("--npz", action="store_true", help="also write samples.npz, for the ADM evaluator")
    add("--npz-size", type=int, metavar="PIXELS", help="default: the images' own")
    options.add_prompts(parser)
    options.add_method(parser, several=False)
    options.add_model(parser)
    options.add_sampling(parser)


def run(args: Namespace) -> None:
    prompts = options.prompts(args)
    if prompts is None and args.count is None and args.per_prompt is None:
        raise BadValue("give --label, --prompt or --prompts, or --count to cover every class")
    method = {name: options.method_argument(name, getattr(args, name)) for name in options.METHOD}
    names = ("drafter", "seed", "count", "per_prompt", "layout", "batch_size", "npz", "npz_size")
    done = jobs.generate(
        options.model(args),
        prompts,
        args.out,
        method=Method(**method),
        sampling=options.sampling(args),
        progress=args.progress,
        **{name: getattr(args, name) for name in names},
    )
    rank, size = rank_and_size()
    report = f"{done.new} new and {done.earlier} earlier images in {args.out}"
    if done.new:
        report += f": {done.tokens_a_step:.2f} tokens a step, {done.seconds:.1f} s"
    print(f"rank {rank}: {report}" if size > 1 else report)
    if done.npz:
        print(f"saved {done.npz}")
    if done.failed:
        raise BadValue(f"{len(done.failed)} of the images failed, as listed above")
