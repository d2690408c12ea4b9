"""Output folders that belong to one run, so that it can resume and no other can overwrite it."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import nn

from . import checkpoints, files

FORMAT = 1  # of run.json, and of everything else in the folder


def rank_and_size() -> tuple[int, int]:
    """This process's place under torchrun."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def lock(folder: Path) -> FileLock:
    return FileLock(folder / ".lock")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def fingerprint(module: nn.Module | None) -> str:
    """Tells weights apart wherever their files have moved, in fp32 and bf16 alike.

    It sums their bits, so it does not depend on how our layers name, order or stack them.
    """
    total = 0
    for weight in () if module is None else module.parameters():
        for part in weight.detach().flatten().split(2**24):
            total += int(part.bfloat16().view(torch.int16).sum())
    return digest(total)


def claim(folder: Path, command: str, settings: dict[str, Any], outputs: Sequence[str]) -> None:
    """Starts a run in `folder`, or checks that the one there is the same.

    `outputs` are patterns for what the run writes: without a run.json, none may exist.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    record, advice = folder / "run.json", "choose another --out"
    ours = json.loads(json.dumps({"format": FORMAT, "command": command, **settings}))
    with lock(folder):
        if not record.exists():
            for path in (path for pattern in outputs for path in folder.glob(pattern)):
                raise ValueError(f"{path} exists and is not from a run that can resume; {advice}")
            files.write_json(record, ours)
        theirs = checkpoints.read_json(record)
    if theirs.get("format") != FORMAT:
        raise ValueError(f"{record} is not in a format that this version reads; {advice}")
    for key, value in ours.items():
        if theirs.get(key) != value:
            difference = f"{key} is {theirs.get(key)} there and {value} here"
            raise ValueError(f"{folder} holds a different run: {difference}; {advice}")
