"""Compare speeds and rules on a small built-in model. Needs no network and no GPU."""

import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path

from .. import demo
from ..demo import compare
from ..evaluation.sheet import contact_sheet
from ..io import images
from ..models.loading import load_model
from . import options

_NEXT = "lantern generate --model demo --label 7 8 9 --out shoes-and-bags"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")
    add("--seed", type=options.seed, default=0, help="default: 0")
    add("--device", help="default: a GPU if there is one")


def run(args: Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    model = load_model(demo.MODEL, vq=demo.VQ, device=args.device)
    print(f"{model.labels} images of {model.length} tokens, one at a time, on {model.device}")
    print(
        f"\n{'Lossless sampling':30}{'ms an image':>12}{'times as fast':>16}{'tokens a step':>15}"
    )
    for speed in compare.speeds(model, args.seed):
        gain = f"{speed.speed_up:.1f} ± {speed.error:.1f}" if speed.error else "1"
        print(f"{speed.name:30}{1000 * speed.seconds:12.1f}{gain:>16}{speed.tokens_a_step:15.2f}")

    print(f"\n{'Rule':30}{'tokens a step':>15}")
    rows = {}
    for drawn in compare.rules(model, args.seed):
        print(f"{drawn.name:30}{drawn.tokens_a_step:15.2f}", flush=True)
        rows[f"{drawn.name}\n{drawn.tokens_a_step:.2f} tokens a step"] = drawn.images
    names = itertools.chain(["demo.png"], (f"demo-{n}.png" for n in itertools.count(2)))
    path = next(args.out / name for name in names if not (args.out / name).exists())
    images.save(contact_sheet(demo.CLASSES, rows), path)
    print(f"\nThe last two rules change the distribution. Compare their pictures in {path}")
    print(f"Next, draw your own: {_NEXT}")
