"""The flags for the model, the prompts and sampling, which several subcommands share."""

import codecs
import os
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import torch

from ..io.prompts import Entry, read_prompts
from ..models.base import ImageModel
from ..models.loading import FAMILIES, load_model


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not -(2**62) <= int(text) < 2**62:
        raise ArgumentTypeError(f"must be within 2**62 of 0, not {text}")
    return int(text)


def _text(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):  # bytes that Python kept raw
        raise ArgumentTypeError(f"{text!r} is not in this terminal's encoding")
    return text


def add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, help="a path, owner/repository or owner/repository/file")
    add("--vq", help="the VQGAN, for LlamaGen, Anole and Lumina-mGPT")
    add("--grid", type=positive, help="tokens along a side, where the checkpoint does not say")
    add("--heads", type=positive, help="attention heads, where the checkpoint does not say")
    add("--text-encoder", help="for LlamaGen's captions (default: the Flan-T5 that fits)")
    add("--tokenizer", help="the text tokenizer, for another family's folder that has none")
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


def _encoding(text: str) -> str:
    try:
        b" ".decode(text, "ignore")
    except LookupError:
        raise ArgumentTypeError(f"{text!r} is not an encoding, as gbk and cp1251 are") from None
    return codecs.lookup(text).name


def add_prompts(parser: ArgumentParser, *, negative: bool = True) -> None:
    group = parser.add_argument_group("prompts")
    add = group.add_mutually_exclusive_group().add_argument
    add("--label", type=int, nargs="+", action="extend", help="classes")
    add("--prompt", type=_text, nargs="+", action="extend", help="captions, each in quotes")
    add("--prompts", type=Path, metavar="FILE", help="text, CSV, TSV, JSON, or a folder of .txt")
    group.add_argument("--encoding", type=_encoding, help="of text files that are not UTF-8")
    if negative:
        about = "what guidance steers from"
        group.add_argument("--negative-prompt", type=_text, metavar="TEXT", help=about)


def _model(args: Namespace, pixels: bool) -> ImageModel:
    device = args.device
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    loaded = load_model(
        args.model,
        vq=args.vq,
        grid=args.grid,
        heads=args.heads,
        text_encoder=args.text_encoder,
        tokenizer=args.tokenizer,
        family=args.family,
        device=device,
        dtype=args.dtype and getattr(torch, args.dtype),
    )
    if loaded.device.type == "cuda":
        torch.cuda.set_device(loaded.device)
    if pixels and loaded.needs_vq and loaded.vq is None:
        raise ValueError(f"{args.model} needs --vq, the VQGAN file that goes with it")
    return loaded


def load(args: Namespace, *, pixels: bool = True) -> tuple[ImageModel, list[Entry]]:
    """The model and its prompts. With no flag for them, every class of a model that has classes."""
    for prompt in filter(os.path.isfile, args.prompt or ()):
        warnings.warn(f"{prompt!r} is the caption itself; --prompts reads a file", stacklevel=1)
    model = _model(args, pixels)
    if args.prompts:
        entries = read_prompts(args.prompts, bool(model.labels), encoding=args.encoding)
    else:
        entries = [Entry(prompt) for prompt in args.label or args.prompt or range(model.labels)]
    if not entries and not getattr(args, "images", None):
        raise ValueError("this model reads captions; give --prompt or --prompts")
    for entry in entries:
        model.check(entry.prompt)
    return model, entries


def sampling(args: Namespace, model: ImageModel) -> dict[str, Any]:
    return {
        "cfg_scale": model.cfg_scale if args.cfg is None else args.cfg,
        "temperature": args.temperature,
        "top_k": model.top_k if args.top_k is None else args.top_k,
        "top_p": args.top_p,
    }


def negative_prompt(args: Namespace, model: ImageModel) -> str | None:
    """None where it has no effect."""
    given = (args.negative_prompt or "").strip() or None
    model.check_negative(given)
    if given and sampling(args, model)["cfg_scale"] == 1:
        warnings.warn("--negative-prompt has no effect under --cfg 1", stacklevel=1)
        return None
    return given
