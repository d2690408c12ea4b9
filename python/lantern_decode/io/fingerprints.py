"""Short names for what files hold, which stay the same when the files are moved or renamed."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import checkpoints, files
from .runs import digest

_PROVENANCE = ("_name_or_path", "transformers_version")
_CACHED_FROM = 2**26  # bytes; less is hashed in a few hundredths of a second
# A file's times may miss a change that closely follows another: they are coarse, and writes to a
# mapped page are noted once until it is flushed. So a younger file's fingerprint is not cached.
_SETTLED_SECONDS = 60


def _of_tensor(weight: Tensor) -> str:
    data = weight.detach().contiguous().flatten().view(torch.uint8).numpy()
    return f"{weight.dtype} {list(weight.shape)} {hashlib.sha256(data.data).hexdigest()}"


def _of_weights(path: Path, config: dict[str, Any]) -> str:
    weights = checkpoints.read_weights(path)
    with ThreadPoolExecutor(8) as pool:
        hashes = dict(zip(weights, pool.map(_of_tensor, weights.values()), strict=True))
    return digest(json.dumps([hashes, config], sort_keys=True))


def _cache_entry(paths: Sequence[Path], config: dict[str, Any]) -> Path | None:
    """Where the fingerprint of these files, as they are now, is cached. None if it may not be."""
    stats = [path.stat() for path in paths]
    changed = max((max(stat.st_mtime, stat.st_ctime) for stat in stats), default=0)
    if sum(stat.st_size for stat in stats) < _CACHED_FROM:
        return None
    if time.time() - changed < _SETTLED_SECONDS:
        return None
    key = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path, stat in zip(paths, stats, strict=True):
        # No program can set ctime. The samples are for file systems that make up their times.
        state = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        key.update(ascii(state).encode())
        with path.open("rb", buffering=0) as file:
            for offset in range(0, stat.st_size, stat.st_size // 64 + 1):
                file.seek(offset)
                key.update(file.read(4096))
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "lantern-kernels", "fingerprints", key.hexdigest())


def of_checkpoint(name: str | Path) -> str:
    """Of the weights as they are stored, and their config. How we lay them out has no part."""
    path = checkpoints.locate(name)
    paths = checkpoints.weight_files(path)
    config = {k: v for k, v in checkpoints.read_config(path).items() if k not in _PROVENANCE}
    entry = _cache_entry(paths, config)
    if entry is None:
        return _of_weights(path, config)
    with contextlib.suppress(OSError):
        if cached := re.fullmatch(rb"[0-9a-f]{16}", entry.read_bytes()):
            return cached[0].decode()
    fingerprint = _of_weights(path, config)
    with contextlib.suppress(OSError):  # a read-only home only costs time
        if _cache_entry(paths, config) == entry:
            entry.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(entry, fingerprint)
    return fingerprint


def _of_file(path: Path) -> str | None:
    state = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(2**20):
                state.update(block)
    except OSError:  # whoever reads it says why
        return None
    return state.hexdigest()[:16]


def of_files(paths: Sequence[Path]) -> list[str | None]:
    with ThreadPoolExecutor(8) as pool:
        parts = (paths[first : first + 1024] for first in range(0, len(paths), 1024))
        return [found for part in parts for found in pool.map(_of_file, part)]
