"""Checkpoints whose outputs under the upstream programs are known. See tests/data/upstream."""

import functools
import hashlib
import json
import math
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

DATA = Path(__file__).parents[1] / "data/upstream"
FULL = Path(folder) if (folder := os.environ.get("LANTERN_CONFORMANCE")) else None
SOURCES = ["small", "full"] if FULL else ["small"]


def seeded(name, shape):
    """A weight that depends on its name alone. SHAKE, unlike a library's generator, is fixed."""
    stream = hashlib.shake_128(name.encode()).digest(2 * math.prod(shape))
    values = np.frombuffer(stream, "<i2").reshape(shape) / 2**15  # in [-1, 1)
    if "norm" in name and name.endswith("weight") and len(shape) < 3:
        values = 1 + values / 2
    elif "tok_embeddings" in name or "embed_tokens" in name:
        values = 2 * values  # or the prompt drowns them, and an image repeats one token
    else:
        values = values * (math.sqrt(3 / math.prod(shape[1:])) if shape[1:] else 0.1)
    return torch.from_numpy(values).float()


def write_checkpoints(folder):
    """Writes every file of checkpoints.json under `folder`, as its upstream program saves it."""
    for name, entry in json.loads((DATA / "checkpoints.json").read_text()).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        weights = {key: seeded(f"{name}/{key}", shape) for key, shape in entry["shapes"].items()}
        if path.suffix == ".safetensors":
            save_file(weights, path)
        else:
            torch.save({entry["under"]: weights} if "under" in entry else weights, path)
        if "config" in entry:
            path.with_name("config.json").write_text(json.dumps(entry["config"]))


def read_expected(source, name, device="cpu"):
    """The upstream outputs for the checkpoints in the folder `name`."""
    path = DATA / f"{name.replace('/', '-')}.safetensors"
    if source == "full":  # where both layouts hold one model
        path = FULL / name.removesuffix("/hf") / "expected.safetensors"
    return load_file(path, device=str(device))


@functools.cache
def _scratch():
    scratch = tempfile.TemporaryDirectory()  # removed at exit
    write_checkpoints(Path(scratch.name))
    return scratch


def checkpoints(source):
    """The folder of checkpoints, which tests share and must not change."""
    return FULL if source == "full" else Path(_scratch().name)
