"""Generate images. Writes a PNG for each and results.jsonl, and resumes if it was stopped."""

import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tqdm import tqdm

from .. import drafters
from ..decoder import Decoder
from ..io import image_folder, runs
from ..models.eagle import load_drafter
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_prompts(parser, required=True)
    add("--out", type=Path, required=True, metavar="DIR")
    add("--drafter", help="an EAGLE drafter, for the dynamic and static trees")
    add("--draft", choices=drafters.NAMES, help="default: a tree with a drafter, else jacobi")
    add("--rule", choices=options.RULES, default="exact", help="default: exact, which is lossless")
    add("--delta", type=float, help="for lantern and bounded (default: 0.1)")
    add("--ratio", type=float, help="for lantern++ (default: 3)")
    options.add_shapes(parser)
    add("--batch-size", type=options.positive, default=8, help="default: 8")
    options.add_model(parser)
    options.add_sampling(parser)


def _budget(args: Namespace) -> float:
    """The rule's delta or ratio. A flag that the rule ignores gets a warning."""
    used = {"exact": None, "lantern++": "ratio"}.get(args.rule, "delta")
    for flag in ("delta", "ratio"):
        if getattr(args, flag) is not None and flag != used:
            print(f"warning: --{flag} has no effect under --rule {args.rule}", file=sys.stderr)
    if args.rule == "lantern++":
        return 3.0 if args.ratio is None else args.ratio
    return 0.1 if args.delta is None else args.delta


def run(args: Namespace) -> None:
    budget, tree = _budget(args), options.tree(args)
    model = options.model(args)
    prompts, sampling = options.read_prompts(args, model), options.sampling(args, model)
    drafter = load_drafter(args.drafter, model) if args.drafter else None
    k = options.neighbor_count(args.rule, args.k, model)
    rule = options.rule(args.rule, options.neighbors(k, model), budget)
    decoder = Decoder(
        model, drafter, draft=args.draft, rule=rule, tree=tree, window=args.window, **sampling
    )
    settings = options.identity(model) | sampling | {
        "drafter": runs.fingerprint(drafter),
        "draft": decoder.draft,
        "tree": tree,
        "window": args.window,
        "rule": args.rule,
        "k": k,
        "budget": budget,
        "seed": args.seed,
        "prompts": runs.digest(prompts),
    }  # fmt: skip
    runs.claim(args.out, "generate", settings, image_folder.OUTPUTS)

    rank, size = runs.rank_and_size()
    done, share = image_folder.tidy(args.out), range(rank, len(prompts), size)
    pending = [i for i in share if i not in done or not (args.out / done[i]["file"]).exists()]
    steps, began = 0, time.perf_counter()
    total, initial = len(share) * model.length, (len(share) - len(pending)) * model.length
    with tqdm(total=total, initial=initial, unit="token", disable=rank > 0 or not pending) as bar:
        for first in range(0, len(pending), args.batch_size):
            indices = pending[first : first + args.batch_size]
            made = decoder.generate(
                [prompts[i] for i in indices],
                seed=[args.seed + i for i in indices],
                batch_size=args.batch_size,
                progress=bar.update,
            )
            image_folder.add(args.out, indices, made)
            steps += sum(result.steps for result in made)
    image_folder.tidy(args.out)
    report = f"{len(pending)} new and {len(share) - len(pending)} earlier images in {args.out}"
    if pending:
        rate, seconds = len(pending) * model.length / steps, time.perf_counter() - began
        report += f": {rate:.2f} tokens a step, {seconds:.1f} s"
    print(f"rank {rank}: {report}" if size > 1 else report)
