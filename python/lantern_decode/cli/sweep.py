"""Measure speed against quality over a grid of drafts and rules. Resumes if it was stopped."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor
from tqdm import tqdm

from .. import drafters
from ..decoder import Decoder, Result
from ..evaluation import report
from ..evaluation.ambiguity import top_probabilities
from ..evaluation.quality import ClipScore, Features
from ..evaluation.timing import Timed, timed
from ..extras import need
from ..io import checkpoints, files, images, runs
from ..models.base import ImageModel
from ..models.eagle import load_drafter
from . import options

_OUTPUTS = ("sweep.*", "ambiguity.png", "rows")


class Point(NamedTuple):
    draft: str
    rule: str
    k: int | None = None
    budget: float | None = None

    def __str__(self) -> str:
        return "-".join(str(part) for part in self if part is not None)


_PLAIN = Point("none", "exact")


def add_arguments(parser: ArgumentParser) -> None:
    add, rules = parser.add_argument, list(options.RULES)
    options.add_prompts(parser, required=False)
    add("--out", type=Path, required=True, metavar="DIR")
    add("--count", type=options.positive, default=500, help="images a row (default: 500)")
    add("--drafter", help="an EAGLE drafter, for the dynamic and static trees")
    add("--draft", choices=drafters.NAMES, nargs="+", help="default: all that can run")
    add("--rule", choices=rules, nargs="+", default=rules, help="default: all")
    add("--delta", type=float, nargs="+", default=[0.1, 0.4], help="default: 0.1 0.4")
    add("--ratio", type=float, nargs="+", default=[3.0], help="default: 3")
    options.add_shapes(parser)
    add("--batch-size", type=options.positive, default=8, help="default: 8")
    add(
        "--reference",
        type=Path,
        metavar="DIR",
        help="images to compare with (default: plain sampling)",
    )
    add("--features", default="facebook/dinov2-small", help="a vision model, or inception for FID")
    add("--feature-size", type=options.positive, help="pixels that it sees (default: its own)")
    add("--clip", default="openai/clip-vit-base-patch32", help="scores captions; none turns it off")
    options.add_model(parser)
    options.add_sampling(parser)


def _grid(args: Namespace, model: ImageModel) -> list[Point]:
    drafts = args.draft or (drafters.NAMES if args.drafter else ["jacobi"])
    budgets = {"exact": [None], "lantern++": args.ratio}
    points = [
        Point(draft, rule, options.neighbor_count(rule, args.k, model) or None, budget)
        for draft in drafts
        for rule in args.rule
        for budget in budgets.get(rule, args.delta)
        if draft != "none"
    ]
    return list(dict.fromkeys([_PLAIN, *points]))


def _decoders(
    args: Namespace, model: ImageModel, grid: list[Point]
) -> tuple[Callable[[Point], Decoder], str]:
    """Checks every point. Returns a maker of decoders, and a fingerprint of their drafting."""
    drafter = load_drafter(args.drafter, model) if args.drafter else None
    table, tree = options.neighbors(max(point.k or 0 for point in grid), model), options.tree(args)

    def make(point: Point) -> Decoder:
        rule = options.rule(
            point.rule, None if table is None else table[:, : point.k], point.budget or 0
        )
        return Decoder(
            model, drafter, draft=point.draft, rule=rule, window=args.window,
            tree=tree if point.draft == "static" else None, **options.sampling(args, model),
        )  # fmt: skip

    for point in grid:
        make(point)
    return make, runs.digest([runs.fingerprint(drafter), tree, args.window])


def _pictures(results: list[Result]) -> Iterator[Image.Image]:
    """Results would keep their images, and a row can have tens of thousands."""
    return (dataclasses.replace(result).image for result in results)


def _reference(
    args: Namespace, model: ImageModel, features: Features, draw: Callable[[Point, int], Timed]
) -> Tensor:
    path = args.out / "rows" / "reference.safetensors"
    if not path.exists():
        if args.reference:
            read = (images.read(file, model.side()) for file in images.find(args.reference))
            found = features(image for image in read if image is not None)
        else:  # other seeds than the rows', so that plain against plain shows the noise
            found = features(_pictures(draw(_PLAIN, args.seed + args.count).results))
        if len(found) < 2:
            raise ValueError(f"{args.reference} must hold at least 2 readable images")
        files.write_tensors(path, {"features": found})
    return checkpoints.read_file(path)["features"]


def run(args: Namespace) -> None:
    if args.count < 2:
        raise ValueError("--count must be at least 2 for a Fréchet distance")
    if runs.rank_and_size()[1] > 1:
        raise ValueError("a sweep times one device; run it without torchrun")
    need("matplotlib", "sweep")
    given = args.reference and [
        str(p.relative_to(args.reference)) for p in images.find(args.reference)
    ]
    model = options.model(args)
    listed, sampling = options.read_prompts(args, model), options.sampling(args, model)
    prompts, grid = [listed[i % len(listed)] for i in range(args.count)], _grid(args, model)
    make, drafting = _decoders(args, model, grid)
    features = Features(args.features, args.feature_size, model.device)
    clip = None if model.labels or args.clip == "none" else ClipScore(args.clip, model.device)
    flags = ("count", "seed", "batch_size", "features", "feature_size", "clip")
    settings: dict[str, Any] = {flag: getattr(args, flag) for flag in flags}
    settings |= {"prompts": runs.digest(prompts), "reference": runs.digest(given)}
    settings |= {"drafter": drafting, "device": model.device.type, "dtype": str(model.dtype)}
    runs.claim(args.out, "sweep", options.identity(model) | sampling | settings, _OUTPUTS)
    folder = args.out / "rows"
    folder.mkdir(exist_ok=True)

    def draw(point: Point, seed: int) -> Timed:
        with tqdm(total=args.count * model.length, desc=str(point), unit="token") as bar:
            return timed(make(point), model, prompts, seed, args.batch_size, bar.update)

    reference = _reference(args, model, features, draw)
    for point in grid:
        if (folder / f"{point}.json").exists():
            continue
        made = draw(point, args.seed)
        if point == _PLAIN:
            top = top_probabilities(model, made.results[:64], sampling["cfg_scale"])
            report.plot_ambiguity(args.out / "ambiguity.png", top)
        row = point._asdict() | {
            "tokens_a_step": made.tokens_a_step,
            "seconds": made.seconds,
            "pooled_share": made.pooled_share,
            "distance": features.distance(features(_pictures(made.results)), reference),
            "clip_score": clip and clip(_pictures(made.results), [str(p) for p in prompts]),
        }
        files.write_json(folder / f"{point}.json", row)

    # Rows from an earlier, different grid stay in the table.
    paths = [folder / f"{point}.json" for point in grid]
    rows = [checkpoints.read_json(p) for p in dict.fromkeys(paths + sorted(folder.glob("*.json")))]
    rows = [row | {"speed_up": rows[0]["seconds"] / row["seconds"]} for row in rows]
    table = report.table(rows, features.title)
    files.write_text(args.out / "sweep.md", table)
    report.write_csv(args.out / "sweep.csv", rows)
    report.plot_trade_off(args.out / "sweep.png", rows, features.title)
    print(table, end="")
