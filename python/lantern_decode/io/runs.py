"""Output folders that belong to one run, so that it can resume and no other can overwrite it.

A run is identified by the contents and settings that decide its output, and by nothing else.
Files count by what they hold, never by their names. A setting that has no effect is None, which
is also how one that run.json lacks is read: a new flag needs no new format if None is its default.
"""

import datetime
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from filelock import FileLock, Timeout

from . import checkpoints, files

FORMAT = 2  # of run.json, and of everything else in the folder
_ADVICE = "choose another --out"
_ANY = ("*", "*/*")

Settings = dict[str, Any]


def rank_and_size() -> tuple[int, int]:
    """This process's place under torchrun, which sets both variables. Clusters leave stray ones."""
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not (rank and size):
        return 0, 1
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(f"RANK is {rank} and WORLD_SIZE is {size}; unset them for one process")
    return int(rank), int(size)


def lock(folder: Path) -> FileLock:
    return FileLock(folder / ".lock")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def written(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """The matching files, without empty ones or hidden ones such as macOS's `._*`."""
    for pattern in patterns:
        yield from (p for p in folder.glob(pattern) if p.name[0] != "." and p.stat().st_size)


def recorded(folder: Path, outputs: Sequence[str]) -> Settings:
    """The settings, in any format, of the run in `folder`, if it has written some `outputs`."""
    started = (folder / "run.json").is_file() and any(written(folder, outputs))
    return checkpoints.read_json(folder / "run.json") if started else {}


def read_back(path: Path) -> Any:
    """Tensors that a run wrote, and can make again."""
    try:
        return checkpoints.read_file(path)
    except ValueError as error:
        raise ValueError(f"{path} is damaged; delete it, and that work is done again") from error


def check_same(folder: Path, theirs: Settings, ours: Settings, free: Collection[str] = ()) -> None:
    theirs, ours = json.loads(json.dumps([theirs, ours]))  # as stored: tuples become lists
    for key in ours | theirs:
        if key not in free and theirs.get(key) != ours.get(key):
            there, here = ("not set" if s.get(key) is None else s[key] for s in (theirs, ours))
            difference = f"{key} is {there} there and {here} here"
            raise ValueError(f"{folder} holds a different run: {difference}; {_ADVICE}")


def _in_use(folder: Path) -> bool:
    for path in folder.glob(".rank-*"):
        try:
            with FileLock(path, blocking=False):
                pass
        except Timeout:
            return True
        path.unlink(missing_ok=True)  # its process was killed
    return False


def wait_for_the_others() -> None:
    """torchrun stops every process once one exits with an error, so none leaves before the last."""
    if dist.is_available() and dist.is_torchelastic_launched() and rank_and_size()[1] > 1:
        dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
        dist.barrier()
        dist.destroy_process_group()


@contextmanager
def claim(
    folder: Path,
    settings: Settings,
    outputs: Sequence[str],
    upgrade: Callable[[Settings], Settings],
    unused: Collection[str] = (),
    adopted: Collection[str] = (),
) -> Iterator[Settings]:
    """Starts a run in `folder`, or checks that the one there is the same, and holds the folder.

    Args:
        outputs: patterns for what the run writes. Until one exists, any run may take the folder.
        upgrade: turns the settings of a folder in format 1 into today's.
        unused: settings that may still change, because nothing that they decide is written yet.
        adopted: settings that the first process to come chooses for all. Yields the final ones.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    path, ours = folder / "run.json", json.loads(json.dumps({"format": FORMAT} | settings))
    presence = FileLock(folder / f".rank-{rank_and_size()[0]}", blocking=False)
    with lock(folder):
        output, shared = next(written(folder, outputs), None), _in_use(folder)
        if output and not path.exists():
            raise ValueError(f"{output} exists and is not from a run that can resume; {_ADVICE}")
        stored = theirs = checkpoints.read_json(path) if path.exists() else {}
        if stored and stored.get("format") not in (1, FORMAT):
            raise ValueError(f"{path} is not in a format that this version reads; {_ADVICE}")
        # Another command's outputs match other patterns, so any file counts as one.
        other = stored and stored.get("command") != ours["command"]
        if other and (shared or any(p != path and p.is_file() for p in written(folder, _ANY))):
            check_same(folder, {"command": stored.get("command")}, {"command": ours["command"]})
        if output or shared:
            if stored["format"] == 1:
                theirs = upgrade(stored) | {"format": FORMAT}
            ours |= {key: theirs.get(key) for key in adopted}
            check_same(folder, theirs, ours, () if shared else unused)
        if stored != ours:
            files.write_json(path, ours)
        if not shared:
            files.clear_partials(folder)
        try:
            presence.acquire()
        except Timeout:
            raise ValueError(f"another process is writing to {folder}; {_ADVICE}") from None
    try:
        yield ours
    finally:
        with lock(folder):
            presence.release()
            Path(presence.lock_file).unlink(missing_ok=True)
