"""The flags that several commands share, and the arguments of a job that they stand for."""

import codecs
import functools
import os
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import torch

from .. import jobs
from ..errors import BadValue
from ..method import DRAFTS, RULES
from ..models.loading import FAMILIES

_DTYPES = ("int16", "float32", "bfloat16", "float16")
METHOD = ("draft", "rule", "nodes", "window", "tree", "depth", "beam", "k", "delta", "ratio")


def seed(text: str) -> int:
    if not -(2**62) <= int(text) < 2**62:
        raise ArgumentTypeError(f"must be within 2**62 of 0, not {text}")
    return int(text)


def grid(text: str) -> int | tuple[int, int]:
    rows, by, columns = text.lower().replace("×", "x").partition("x")
    return (int(rows), int(columns)) if by else int(rows)


def nodes(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _text(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):  # bytes that Python kept raw
        raise ArgumentTypeError(f"{text!r} is not in this terminal's encoding")
    return text


def _encoding(text: str) -> str:
    try:
        b" ".decode(text, "ignore")
    except (LookupError, UnicodeError):
        raise ArgumentTypeError(f"{text!r} is not an encoding, as gbk and cp1251 are") from None
    return codecs.lookup(text).name


def add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, help="demo, a path, owner/repository or owner/repository/file")
    add("--vq", help="the VQGAN, for LlamaGen, Anole and Lumina-mGPT")
    add("--grid", type=grid, help="tokens along a side, or rows and columns as in 32x48")
    add("--heads", type=int, help="attention heads, where the checkpoint does not say")
    add("--text-encoder", help="for LlamaGen's captions (default: the Flan-T5 that fits)")
    add("--tokenizer", help="the text tokenizer, for another family's folder that has none")
    add("--family", choices=FAMILIES, help="where the name does not tell Lumina from Anole")
    add("--device", help="default: a GPU if there is one")
    add("--dtype", choices=_DTYPES, help="default: bfloat16 on a GPU, int16 on an x86-64 CPU")


def model(args: Namespace) -> jobs.ModelFiles:
    names = ("vq", "grid", "heads", "text_encoder", "tokenizer", "family", "device")
    dtype = args.dtype and getattr(torch, args.dtype)
    return jobs.ModelFiles(args.model, dtype=dtype, **{name: getattr(args, name) for name in names})


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--cfg", type=float, help="guidance scale; 1 is off (default: the model's own)")
    add("--temperature", type=float, default=1.0, help="0 is greedy (default: 1)")
    add("--top-k", type=int, help="0 is off (default: the model's own)")
    add("--top-p", type=float, default=1.0, help="default: 1")
    add("--seed", type=seed, default=0, help="image i has this seed plus i (default: 0)")


def sampling(args: Namespace) -> jobs.Sampling:
    negative = getattr(args, "negative_prompt", None)
    return jobs.Sampling(args.cfg, args.temperature, args.top_k, args.top_p, negative)


def add_prompts(parser: ArgumentParser, *, negative: bool = True) -> None:
    group = parser.add_argument_group("prompts")
    add = group.add_mutually_exclusive_group().add_argument
    add("--label", type=int, nargs="+", action="extend", help="classes")
    add("--prompt", type=_text, nargs="+", action="extend", help="captions, each in quotes")
    add("--prompts", type=Path, metavar="FILE", help="text, CSV, TSV, JSON, or a folder of .txt")
    add = group.add_argument
    add("--column", metavar="NAME", help="the column or field that holds the prompts")
    add("--encoding", type=_encoding, help="of text files that are not UTF-8")
    if negative:
        add("--negative-prompt", type=_text, metavar="TEXT", help="what guidance steers from")


def prompts(args: Namespace) -> jobs.PromptFile | list[int | str] | None:
    if args.prompts:
        return jobs.PromptFile(args.prompts, args.column, args.encoding)
    if args.column and not getattr(args, "images", None):
        raise BadValue("--column names a column of --prompts, which was not given")
    typed = args.prompt or []
    file = next((x for x in typed if os.path.isfile(x) and ("." in x or "/" in x)), None)
    if file and not (args.out / "run.json").exists():  # a run that began with it may finish
        raise BadValue(f"--prompt would draw the words {file!r}; --prompts reads a file")
    if len(typed) > 1 and not any(" " in prompt for prompt in typed):
        quoted = " ".join(typed)
        warnings.warn(f'each word is a prompt; for one, write --prompt "{quoted}"', stacklevel=1)
    return args.label or args.prompt


def add_method(parser: ArgumentParser, *, several: bool) -> None:
    """With `several`, each flag takes a list, and a sweep tries their combinations."""
    group = parser.add_argument_group("draft and rule")
    group.add_argument("--drafter", help="an EAGLE drafter, such as train-drafter makes, or demo")
    add = functools.partial(group.add_argument, nargs="+" if several else None)
    for flag, names, default in (
        ("--draft", DRAFTS, "all that can run" if several else "recall, if exact"),
        ("--rule", RULES, "all" if several else "exact, which is lossless"),
    ):
        add(flag, help=f"{', '.join(names)}, or your own as file.py:name (default: {default})")
    add("--nodes", type=nodes, help="of a step's tree; 1 is plain decoding (default: auto)")
    add("--delta", type=float, help=f"for lantern and bounded (default: 0.1{' 0.4' * several})")
    add("--ratio", type=float, help="for lantern++ (default: 3)")
    add("--k", type=int, help="neighbors (default: 1000, 10 for lantern++; at most codes / 8)")
    add("--window", type=int, help="jacobi's drafts a step (default: 32)")
    add("--tree", help="the static tree: paths like [[0],[1],[0,0]], a file of them, or default")
    add("--depth", type=int, help="the dynamic tree's levels (default: 5)")
    add("--beam", type=int, help="nodes that it expands a level (default: 10)")


def method_argument(name: str, value: Any) -> Any:
    """One value of a flag in METHOD, as `Method` takes it."""
    if name == "tree" and value is not None:
        return None if value == "default" else jobs.read_tree(value)
    return jobs.load_own(value) if isinstance(value, str) and ":" in value else value
