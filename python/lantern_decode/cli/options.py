"""The flags that several subcommands share, and what they mean."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lantern_kernels as lk

from ..batch import Sampling
from ..io import prompts, runs
from ..models.base import ImageModel
from ..models.loading import FAMILIES, load_model

RULES = {"exact": None, "lantern": lk.Lantern, "lantern++": lk.LanternPP, "bounded": lk.BoundedTV}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not -(2**62) <= int(text) < 2**62:
        raise ArgumentTypeError(f"must be within 2**62 of 0, not {text}")
    return int(text)


def add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, help="a path, owner/repository or owner/repository/file")
    add("--vq", help="the VQGAN, for LlamaGen, Anole and Lumina-mGPT")
    add("--grid", type=positive, help="tokens along a side, where the checkpoint does not say")
    add("--heads", type=positive, help="attention heads, where the checkpoint does not say")
    add("--text-encoder", help="for LlamaGen's captions (default: the Flan-T5 that fits)")
    add("--family", choices=FAMILIES, help="where the name does not tell Lumina from Anole")
    add("--device", help="default: a GPU if there is one")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on a GPU")


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--cfg", type=float, help="guidance scale (default: the model's own)")
    add("--temperature", type=float, default=1.0, help="0 is greedy (default: 1)")
    add("--top-k", type=int, help="0 is off (default: the model's own)")
    add("--top-p", type=float, default=1.0, help="default: 1")
    add("--seed", type=seed, default=0, help="image i has this seed plus i (default: 0)")


def add_prompts(parser: ArgumentParser, *, required: bool) -> None:
    add = parser.add_mutually_exclusive_group(required=required).add_argument
    add("--label", type=int, nargs="+", action="extend", help="classes")
    add("--prompt", nargs="+", action="extend", help="captions, each in quotes")
    add("--prompts", type=Path, metavar="FILE", help="text, CSV, TSV, JSON or COCO captions")


def add_shapes(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tree", help="the static tree, as JSON like [[0],[1],[0,0]] or a file of it")
    add("--window", type=positive, default=32, help="Jacobi's drafts a step (default: 32)")
    add("--k", type=positive, help="neighbors (default: 10 for lantern++, otherwise 1000)")


def model(args: Namespace, *, pixels: bool = True) -> ImageModel:
    if args.prompts:
        prompts.read_prompts(args.prompts, False)  # a bad file should not wait for the weights
    device = args.device
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    loaded = load_model(
        args.model,
        vq=args.vq,
        grid=args.grid,
        heads=args.heads,
        text_encoder=args.text_encoder,
        family=args.family,
        device=device,
        dtype=args.dtype and getattr(torch, args.dtype),
    )
    if loaded.device.type == "cuda":
        torch.cuda.set_device(loaded.device)
    if pixels and loaded.needs_vq and loaded.vq is None:
        raise ValueError(f"{args.model} needs --vq, the VQGAN file that goes with it")
    return loaded


def read_prompts(args: Namespace, model: ImageModel) -> list[int | str]:
    """With no flag, every class of a model that has classes."""
    found = args.label or args.prompt or list(range(model.labels))
    if args.prompts:
        found = prompts.read_prompts(args.prompts, bool(model.labels))
    if not found:
        raise ValueError("this model reads captions; give --prompt or --prompts")
    for prompt in found:
        model.check(prompt)
    return found


def sampling(args: Namespace, model: ImageModel) -> dict[str, Any]:
    return Sampling.for_model(model, args.cfg, args.temperature, args.top_k, args.top_p)._asdict()


def tree(args: Namespace) -> list[list[int]] | None:
    if args.tree is None:
        return None
    inline = args.tree.lstrip().startswith("[")
    try:
        paths = json.loads(args.tree if inline else prompts.read_text(Path(args.tree)))
        lk.Tree.from_choices(paths)
    except (ValueError, TypeError) as error:
        raise ValueError(f"--tree {args.tree}: {error}") from None
    return paths


def neighbor_count(rule: str, k: int | None, model: ImageModel) -> int:
    if rule == "exact":
        return 0
    return k or min(10 if rule == "lantern++" else 1000, model.codes - 1)


def neighbors(k: int, model: ImageModel) -> Tensor | None:
    return lk.proximity_table(model.codebook(), k) if k else None


def rule(name: str, table: Tensor | None, value: float) -> lk.Rule:
    kind = RULES[name]
    return lk.Exact() if kind is None or table is None else kind(table, value)


def identity(model: ImageModel) -> dict[str, Any]:
    """What a resumed run's model must share with the first's."""
    encoder = getattr(getattr(model, "captions", None), "name", None)
    return {
        "model": runs.fingerprint(model),
        "family": type(model).__name__,
        "grid": model.grid,
        "heads": model.shape.heads,
        "text_encoder": encoder,
    }
