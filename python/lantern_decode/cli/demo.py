"""Draw clothes in six ways with a small built-in model. Needs no network and no GPU."""

import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path

import lantern_kernels as lk

from .. import demo
from ..decoder import Decoder
from ..demo.sheet import contact_sheet
from ..evaluation import quality, timing
from ..io import images
from ..models.eagle import load_drafter
from ..models.loading import load_model
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")
    add("--seed", type=options.seed, default=0, help="default: 0")
    add("--device", help="default: a GPU if there is one")


def run(args: Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    model = load_model(demo.MODEL, vq=demo.VQ, device=args.device)
    drafter, neighbors = load_drafter(demo.DRAFTER, model), lk.proximity_table(model.codebook(), 64)
    methods: dict[str, tuple[str, lk.Rule]] = {
        "Plain decoding": ("none", lk.Exact()),
        "Exact speculation": ("dynamic", lk.Exact()),
        "LANTERN, delta 0.4": ("dynamic", lk.Lantern(neighbors, 0.4)),
        "LANTERN++, ratio 3": ("static", lk.LanternPP(neighbors[:, :10], 3)),
        "BoundedTV, delta 0.4": ("static", lk.BoundedTV(neighbors, 0.4)),
        "Jacobi, exact": ("jacobi", lk.Exact()),
    }
    labels, rows = range(model.labels), {}
    print(f"{len(labels)} images of {model.length} tokens, two at a time, on {model.device}")
    print(f"{'':22}{'tokens a step':>14}{'seconds':>9}")
    for name, (draft, rule) in methods.items():
        decoder = Decoder(model, drafter, draft=draft, rule=rule, cfg_scale=demo.CFG_SCALE)
        made = timing.draw(model, decoder, labels, args.seed, batch_size=2)
        rate = made.figures()["tokens_a_step"].value
        print(f"{name:22}{rate:14.2f}{made.seconds:9.2f}", flush=True)
        rows[f"{name}\n{rate:.2f} tokens a step"] = list(quality.pictures_of(model, made.tokens))
    if model.device.type == "cpu":
        print("A CPU pays for every draft that it scores, so here fewer steps need not be faster.")

    names = itertools.chain(["demo.png"], (f"demo-{n}.png" for n in itertools.count(2)))
    path = next(args.out / name for name in names if not (args.out / name).exists())
    images.save(contact_sheet(demo.CLASSES, rows), path)
    print(f"saved {path}")
