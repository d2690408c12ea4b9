"""Generate images. Writes a PNG for each and results.jsonl, and resumes if it was stopped."""

import sys
import time
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .. import drafters
from ..decoder import Decoder
from ..engine.request import Request
from ..engine.tuner import Choice
from ..io import image_folder, prompts, runs
from ..io.prompts import Entry
from . import format1, identity, methods, options
from .methods import Method, Methods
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


def _draw(
    args: Namespace, decoder: Decoder, length: int, entries: list[Entry], negative: str | None
) -> int:
    """Makes this process's share of the images that the folder lacks. Returns how many failed."""
    rank, size = runs.rank_and_size()
    share = np.arange(rank, len(entries), size)
    pending = share[~image_folder.tidy(args.out, len(entries))[share]]

    def request(index: int) -> Request:
        return Request(entries[index].prompt, seed=args.seed + index, negative_prompt=negative)

    if len(pending):
        _say_size(args, decoder.calibrate(map(request, pending[: args.batch_size].tolist())))
    earlier, made, steps, began = len(share) - len(pending), 0, 0, time.perf_counter()
    with image_progress(len(share), length, earlier, hidden=rank > 0) as progress:
        requests = map(request, map(int, pending))
        for result in decoder.stream(requests, batch_size=args.batch_size, progress=progress):
            index = int(pending[result.index])
            if result.error is None:
                image_folder.add(args.out, index, result, entries[index].source_id)
                made, steps = made + 1, steps + result.steps
            else:
                tqdm.write(f"image {index} failed: {result.error}", file=sys.stderr)
    report = f"{made} new and {earlier} earlier images in {args.out}"
    if made:
        rate, seconds = made * length / steps, time.perf_counter() - began
        report += f": {rate:.2f} tokens a step, {seconds:.1f} s"
    print(f"rank {rank}: {report}" if size > 1 else report)
    return len(pending) - made


def _say_size(args: Namespace, choice: Choice | None) -> None:
    if choice and runs.rank_and_size()[0] == 0:
        gain = f"{choice.tokens_a_step:.1f} tokens a step, {choice.gain:.2f} times as fast as"
        why = f"expect {gain} plain decoding" if choice.nodes > 1 else "no draft is faster here"
        alone = ", without the drafter" if args.drafter and not choice.network else ""
        print(f"--nodes auto chose {choice.nodes}{alone}: {why}", file=sys.stderr)


def _method(args: Namespace, available: Methods, tree: object, recorded: runs.Settings) -> Method:
    """Without --draft, a run goes on with the draft and the size that it recorded."""
    flags = {name: getattr(args, name) for name in methods.FLAGS} | {"tree": tree}
    earlier = recorded.get("draft") if recorded.get("draft") in drafters.NAMES else None
    relaxed = args.rule not in (None, "exact")
    if relaxed and earlier in ("recall", "none"):  # that run was exact, so this is another
        earlier = None
    method = available.choose(args.draft or earlier, args.rule, **flags)
    size_given = args.nodes not in (None, "auto") or (args.window and method.window)
    size_open = not size_given and (method.size == "auto" or not args.draft)
    if size_open and method.draft == earlier != "recall":
        method = method.sized(Method.from_settings(recorded).effective().size)
    for flag in methods.unused_flags(args, [method]):
        where = f"under --draft {args.draft or method.draft} and --rule {args.rule or 'exact'}"
        warnings.warn(f"{flag} has no effect {where}", stacklevel=1)
    if relaxed and (method.draft == "none" or method.size == 1):
        warnings.warn("--rule has no effect on plain decoding, which has no drafts", stacklevel=1)
    return method


def run(args: Namespace) -> None:
    if not (args.label or args.prompt or args.prompts or args.count):
        raise ValueError("give --label, --prompt or --prompts, or --count to cover every class")
    tree, recorded = methods.parse_tree(args.tree), runs.recorded(args.out, image_folder.OUTPUTS)
    model, entries = options.load(args)
    if args.count:
        entries = prompts.spread(prompts.one_caption_an_image(entries), args.count)
    negative, available = options.negative_prompt(args, model), Methods(args, model)
    method = _method(args, available, tree, recorded)
    decoder = available.decoder(method)

    # Under recall a seed's image is the same at any size. Otherwise a run keeps to one size.
    timed = method.size == "auto" and method.draft != "recall"
    if timed:
        choice = decoder.calibrate(entry.prompt for entry in entries[: args.batch_size])
        method = method.sized(choice.nodes if choice else 1)
    deciding = Method("recall") if method.draft == "recall" else method

    settings = {"command": "generate"} | identity.of_model(args, model)
    settings |= identity.of_sampling(available.sampling, model)
    settings |= {"rule": deciding.rule} | deciding._asdict()  # named before the draft that it picks
    settings |= {"seed": args.seed, "negative_prompt": negative}
    settings["prompts"] = runs.digest([entry.prompt for entry in entries])

    def upgrade(old: runs.Settings) -> runs.Settings:
        return format1.generate(old, settings, available, args.out)

    sizes = ("nodes", "window") if timed else ()
    with runs.claim(args.out, settings, image_folder.OUTPUTS, upgrade, adopted=sizes) as agreed:
        if timed:
            _say_size(args, choice if Method.from_settings(agreed) == method else None)
            decoder = available.decoder(Method.from_settings(agreed))
        failed = _draw(args, decoder, model.length, entries, negative)
        complete = image_folder.tidy(args.out, len(entries)).all()
        if complete and (args.npz or args.npz_size):  # under torchrun, in the last to finish
            side = args.npz_size or model.side()
            print(f"saved {image_folder.write_npz(args.out, len(entries), side)}")
    runs.wait_for_the_others()
    if failed:
        raise ValueError(f"{failed} of the images failed, as listed above")
