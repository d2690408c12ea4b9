"""Short names for what files hold, which stay the same when the files are moved or renamed."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from . import checkpoints
from .runs import digest

_PROVENANCE = ("_name_or_path", "transformers_version")


def _of_tensor(weight: Tensor) -> str:
    data = weight.detach().contiguous().flatten().view(torch.uint8).numpy()
    return f"{weight.dtype} {list(weight.shape)} {hashlib.sha256(data.data).hexdigest()}"


def of_checkpoint(name: str | Path) -> str:
    """Of the weights as they are stored, and their config. How we lay them out has no part."""
    path = checkpoints.locate(name)
    weights = checkpoints.read_weights(path)
    config = {k: v for k, v in checkpoints.read_config(path).items() if k not in _PROVENANCE}
    with ThreadPoolExecutor(8) as pool:
        hashes = dict(zip(weights, pool.map(_of_tensor, weights.values()), strict=True))
    return digest(json.dumps([hashes, config], sort_keys=True))


def _of_file(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:  # whoever reads it says why
        return None


def of_files(paths: Sequence[Path]) -> list[str | None]:
    with ThreadPoolExecutor(8) as pool:
        parts = (paths[first : first + 1024] for first in range(0, len(paths), 1024))
        return [found for part in parts for found in pool.map(_of_file, part)]
