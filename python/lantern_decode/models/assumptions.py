"""Settings that weights do not show. A wrong one draws noise, so each is known or refused.

A setting is known if the user gives it, the checkpoint records it, or the checkpoint has a
published name and that model's shape. Other names only help a refusal to suggest a value.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BadValue
from ..io.hub import FOLDER_FILES

_COUNTS = r"(?<![a-z])(bs|batch|batch.?size|steps?|iters?|epochs?|ep|seed|checkpoint|ckpt)[-_=]?\d+"


class AssumedSetting(UserWarning):
    """A loader was given a setting that the checkpoint contradicts, and used the given one."""


def unknown(name: str, likely: Mapping[str, object]) -> BadValue:
    """The refusal for settings that are not known, each with its likely value."""
    settings = " or ".join(setting.replace("-", " ") for setting in likely)
    flags = " ".join(f"--{setting} {value}" for setting, value in likely.items())
    return BadValue(
        f"{name} does not record its {settings}, and a wrong guess draws noise; "
        f"give what it was trained with, probably {flags}"
    )


def _folder_name(folder: Path) -> str:
    if folder.parent.name == "snapshots":  # the hub's cache: models--owner--name/snapshots/commit
        folder = folder.parent.parent
    return folder.name.rpartition("--")[2] if folder.name.startswith("models--") else folder.name


def own_name(path: Path) -> str:
    """What a checkpoint itself is called: its file's stem, or its folder or repository."""
    if path.name in FOLDER_FILES:
        path = path.parent
    return _folder_name(path.absolute()) if path.is_dir() else path.stem


def hints(path: Path, config: Mapping[str, Any]) -> list[str]:
    """The names around a checkpoint, nearest first: its own, its folders', its parent model's."""
    folders = [_folder_name(folder) for folder in path.absolute().parents]
    return [own_name(path), *folders[:2], str(config.get("_name_or_path", ""))]


def likely_grid(names: Sequence[str], sizes: Sequence[int]) -> int:
    """The grid for the first of `sizes`, in pixels, that one of `names` holds, or 0."""
    for name in names:
        text = re.sub(_COUNTS, "", name.lower())
        for number in re.findall(r"\d+", text):
            if number in map(str, sizes):
                stride = 8 if re.search(r"(ds|vq)[-_]?8(?!\d)", text) else 16
                return int(number) // stride
    return 0
