"""What every writer of a run folder needs: its rank, digests, and its own earlier files."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import BadValue
from . import checkpoints


def rank_and_size() -> tuple[int, int]:
    """This process's place under torchrun, which sets both variables. Clusters leave stray ones."""
    rank = os.environ.get("RANK")
    size = os.environ.get("WORLD_SIZE")
    if not (rank and size):
        return 0, 1
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise BadValue(f"RANK is {rank} and WORLD_SIZE is {size}; unset them for one process")
    return int(rank), int(size)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def written(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """The matching files, without empty ones or hidden ones such as macOS's `._*`."""
    for pattern in patterns:
        yield from (p for p in folder.glob(pattern) if p.name[0] != "." and p.stat().st_size)


def read_back(path: Path) -> Any:
    """Tensors that a run wrote, and can make again."""
    try:
        return checkpoints.read_file(path)
    except ValueError as error:
        raise BadValue(f"{path} is damaged; delete it, and that work is done again") from error
