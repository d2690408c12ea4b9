"""A folder that belongs to one run, so that the run can resume and no other can overwrite it.

A run is identified by the contents and settings that decide its output, and by nothing else.
Files count by what they hold, never by their names. A setting that has no effect is None, which
is also how one that run.json lacks is read: a new flag needs no new format if None is its default.
"""

import datetime
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from filelock import FileLock, Timeout

from ..errors import BadValue
from ..io import checkpoints, files, runs

FORMAT = 3  # of run.json, and of everything else in the folder
_ADVICE = "choose another --out"

Settings = dict[str, Any]


def lock(folder: Path) -> FileLock:
    return FileLock(folder / ".lock")


def wait_for_the_others() -> None:
    """torchrun stops every process once one exits with an error, so none leaves before the last."""
    if runs.rank_and_size()[1] > 1 and dist.is_available() and dist.is_torchelastic_launched():
        with process_group("gloo"):
            dist.barrier()


@contextmanager
def process_group(backend: str) -> Iterator[None]:
    """Joins torchrun's processes, unless the caller has. One may wait days for another's share."""
    if dist.is_initialized():
        yield
        return
    dist.init_process_group(backend, timeout=datetime.timedelta(days=7))
    try:
        yield
    finally:
        dist.destroy_process_group()


def _as_stored(settings: Settings) -> Settings:
    """Tuples become lists."""
    return json.loads(json.dumps(settings))


def _damaged_key(stored: Settings) -> str | None:
    """Among those that a job uses before it compares them, one that no release would write."""
    kinds: dict[str, Any] = {"family": str, "batch_size": int | None, "per_prompt": int | None}
    if stored.get("command") == "generate":
        kinds["draft"] = str
        kinds["rule"] = object if stored.get("draft") == "none" else str
    return next((key for key, kind in kinds.items() if not isinstance(stored.get(key), kind)), None)


class RunFolder:
    """Reading and checking change nothing. Only `claim` writes.

    Attributes:
        recorded: the settings of the run that is there. They are empty until one of `outputs`
            exists, since until then any run may take the folder. A migration replaces them.
        before_change: called once the run is accepted, if run.json is about to change.
    """

    def __init__(self, path: str | os.PathLike[str], command: str, outputs: Sequence[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        self.command = command
        self.outputs = outputs
        self.before_change: list[Callable[[], object]] = []
        existing = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not existing.is_dir():
            raise BadValue(f"{existing} is not a folder")
        if not os.access(existing, os.W_OK):
            raise BadValue(f"{existing} cannot be written to; {_ADVICE}")
        self.recorded = self._read(shared=False)

    @property
    def pinned(self) -> Settings:
        """What the folder settles and no command can. docs/generate.md lists the keys."""
        return self.recorded.get("pinned") or {}

    def _read(self, shared: bool) -> Settings:
        """`shared`: another process is at work here, so its run counts though it has no output."""
        record = self.path / "run.json"
        output = next(runs.written(self.path, self.outputs), None)
        if not record.exists():
            if output:
                raise BadValue(f"{output} exists and is not from a run that can resume; {_ADVICE}")
            return {}
        stored = checkpoints.read_json(record)
        if stored.get("format") not in range(1, FORMAT + 1):
            raise BadValue(f"{record} is not in a format that this version reads; {_ADVICE}")
        if stored.get("command") != self.command:
            # Another command's outputs match other patterns, so any file counts as one.
            found = runs.written(self.path, ("*", "*/*"))
            if shared or any(path != record and path.is_file() for path in found):
                self._compare(stored, {"command": self.command})
        if not (output or shared):
            return {}
        if key := _damaged_key(stored):
            raise BadValue(f"{record} has no valid {key}; restore the file, or {_ADVICE}")
        return stored

    def _compare(self, theirs: Settings, ours: Settings) -> None:
        theirs = _as_stored(theirs)
        for key, value in _as_stored(ours).items():
            if theirs.get(key) != value:
                there, here = ("not set" if x is None else x for x in (theirs.get(key), value))
                difference = f"{key} is {there} there and {here} here"
                raise BadValue(f"{self.path} holds a different run: {difference}; {_ADVICE}")

    def check(self, settings: Settings, free: Collection[str] = ()) -> None:
        """Refuses a run that differs in one of `settings`, as soon as those are known."""
        if self.recorded:
            self._compare(self.recorded, {k: v for k, v in settings.items() if k not in free})

    def _in_use(self) -> bool:
        for path in self.path.glob(".rank-*"):
            try:
                with FileLock(path, blocking=False):
                    pass
            except Timeout:
                return True
            path.unlink(missing_ok=True)  # its process was killed
        return False

    def _record(self, settings: Settings, free: Collection[str], shared: bool) -> None:
        stored = self._read(shared)
        # Another process may have begun or upgraded the run since it was read.
        if stored.get("format", FORMAT) == FORMAT:
            self.recorded = stored
        ours = {"format": FORMAT, "command": self.command} | settings
        if self.pinned:
            ours["pinned"] = self.pinned
        unset = dict.fromkeys(key for key in self.recorded if key not in ours)
        self.check(ours | unset, ["format", *(() if shared else free)])
        if stored != _as_stored(ours):
            for prepare in self.before_change:
                prepare()
            files.write_json(self.path / "run.json", ours)

    @contextmanager
    def claim(self, settings: Settings, free: Collection[str] = ()) -> Iterator[None]:
        """Starts the run, or checks that the one there is the same, and holds the folder.

        Args:
            settings: all that identify the run.
            free: those that may differ from the recorded ones, while no other process is at work.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        presence = FileLock(self.path / f".rank-{runs.rank_and_size()[0]}", blocking=False)
        with lock(self.path):
            shared = self._in_use()
            self._record(settings, free, shared)
            if not shared:
                files.clear_partials(self.path)
            try:
                presence.acquire()
            except Timeout:
                raise BadValue(f"another process is writing to {self.path}; {_ADVICE}") from None
        try:
            yield
        finally:
            with lock(self.path):
                presence.release()
                Path(presence.lock_file).unlink(missing_ok=True)
