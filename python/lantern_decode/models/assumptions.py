"""Settings that a checkpoint does not record. A wrong one gives noise, so each guess is told."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# The authors' own names, whose sizes are no guess.
_PUBLISHED = re.compile(r"[ct]2i_[A-Z3]+(_stage\d)?_\d{3}|Lumina-mGPT-\d+B-\d+(-Omni)?")
_COUNTS = r"(?<![a-z])(bs|batch|batch.?size|steps?|iters?|epochs?|ep|seed|checkpoint|ckpt)[-_=]?\d+"


class AssumedSetting(UserWarning):
    """A loader had to assume a setting, or was given one that the checkpoint contradicts."""


def assume(message: str, flag: str) -> None:
    warnings.warn(f"{message}; {flag} overrides it", AssumedSetting, stacklevel=2)


def _folder_name(folder: Path) -> str:
    if re.fullmatch(r"checkpoints|(checkpoint-|epoch)?\d+(-iter\d+)?", folder.name):
        folder = folder.parent  # a trainer's subfolders say nothing
    if folder.parent.name == "snapshots":  # the hub's cache: models--owner--name/snapshots/commit
        folder = folder.parent.parent
    return folder.name.rpartition("--")[2] if folder.name.startswith("models--") else folder.name


def names_of(path: Path, config: Mapping[str, Any]) -> list[str]:
    """What a checkpoint is called, nearest first: its file, its folder, the model it came from."""
    folder = (path if path.is_dir() else path.parent).absolute()
    names = [] if path.is_dir() else [path.stem]
    names += [_folder_name(folder), _folder_name(folder.resolve())]
    cached = [part for part in folder.parts if part.startswith("models--")]
    for other in (*cached, config.get("_name_or_path")):
        names += [_folder_name(Path(other))] if isinstance(other, str) else []
    return [name for name in dict.fromkeys(names) if name] or [str(path)]


def grid_in(name: str, sizes: Sequence[int]) -> int:
    """The grid for the first of `sizes`, in pixels, that `name` holds, or 0."""
    text = re.sub(_COUNTS, "", name.lower())
    pixels = next((int(x) for x in re.findall(r"\d+", text) if x in map(str, sizes)), 0)
    return pixels // (8 if re.search(r"(ds|vq)[-_]?8(?!\d)", text) else 16)


def guess_grid(names: Sequence[str], sizes: Sequence[int], default: int) -> int:
    unknown = f"{names[0]} does not record its grid; assumed"
    for name in names:
        if grid := grid_in(name, sizes):
            if not _PUBLISHED.fullmatch(name):
                assume(f"{unknown} {grid}, from the size in the name {name}", "--grid")
            return grid
    assume(f"{unknown} {default}, and a wrong grid draws noise", "--grid")
    return default
