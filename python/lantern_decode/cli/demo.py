"""Draw clothes in several ways with a small built-in model. Needs no network and no GPU."""

import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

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
    # In fp32 on a GPU too: coarser rounding can turn a seed's image into another.
    model = load_model(demo.MODEL, vq=demo.VQ, device=args.device, dtype=torch.float32)
    drafter, neighbors = load_drafter(demo.DRAFTER, model), lk.proximity_table(model.codebook(), 64)
    ways: dict[str, dict[str, Any]] = {
        "Plain sampling": {"nodes": 1},
        "recall, auto nodes": {},
        "recall, 16 nodes": {"nodes": 16},
        "with a drafter": {"nodes": 16, "drafter": drafter},
        "BoundedTV, delta 0.4": {
            "nodes": 16, "drafter": drafter, "draft": "corrected",
            "rule": lk.BoundedTV(neighbors, 0.4),
        },
        "LANTERN, delta 0.4": {
            "drafter": drafter, "draft": "dynamic", "rule": lk.Lantern(neighbors, 0.4),
        },
    }  # fmt: skip
    labels, rows, plain, baseline = range(model.labels), {}, None, None
    print(f"{len(labels)} images of {model.length} tokens, one at a time, on {model.device}")
    print(f"{'':22}{'tokens a step':>14}{'same images':>13}{'time saved':>14}")
    for name, way in ways.items():
        decoder = Decoder(model, cfg_scale=demo.CFG_SCALE, **way)
        drawn = timing.draw(model, decoder, labels, args.seed, 1, baseline)
        plain, baseline, figures = plain or drawn, baseline or decoder, drawn.figures()
        same = f"{int((drawn.tokens == plain.tokens).all(1).sum())} of {len(labels)}"
        rate, (speed_up, error) = figures["tokens_a_step"].value, figures["speed_up"]
        saved = f"{1 - 1 / speed_up:.0%} ± {error / speed_up**2:.0%}" if error else ""
        print(f"{name:22}{rate:14.2f}{same:>13}{saved:>14}", flush=True)
        rows[f"{name}\n{rate:.2f} tokens a step"] = list(quality.pictures_of(model, drawn.tokens))
    print("recall draws plain sampling's very images. The last two rules give that up for steps.")
    print("Each row is timed in turns with plain sampling, and a saving below 0 is a loss.")
    if model.device.type == "cpu":
        print("A CPU pays for every draft that it scores, so here fewer steps need not be faster.")

    names = itertools.chain(["demo.png"], (f"demo-{n}.png" for n in itertools.count(2)))
    path = next(args.out / name for name in names if not (args.out / name).exists())
    images.save(contact_sheet(demo.CLASSES, rows), path)
    print(f"saved {path}")
