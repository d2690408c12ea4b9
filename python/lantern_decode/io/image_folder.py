"""A folder of generated images and results.jsonl, which several processes may fill at once."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..engine.result import Result
from . import files, images, runs

OUTPUTS = ("results.jsonl", "[0-9][0-9][0-9][0-9][0-9]*.png", "samples.npz")


def _name(index: int) -> str:
    return f"{index:05}.png"


def add(folder: Path, index: int, result: Result, source_id: int | str | None) -> None:
    """The image is saved before its line, so a line means that the work is done."""
    images.save(result.image, folder / _name(index))
    record: dict[str, Any] = {"index": index, "file": _name(index)}
    record["label" if isinstance(result.prompt, int) else "prompt"] = result.prompt
    if source_id is not None:
        record["source_id"] = source_id
    record |= {key: getattr(result, key) for key in ("seed", "steps", "relaxed", "tokens")}
    with runs.lock(folder), (folder / "results.jsonl").open("ab+") as file:
        file.seek(max(0, file.tell() - 1))
        torn = file.read(1) not in (b"", b"\n")  # another process was killed mid-line
        file.write(b"\n" * torn + json.dumps(record).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _content(line: bytes) -> bytes:
    """A crash can leave NULs where the disk had not yet been written."""
    return line.rstrip(b"\0\r\n \t").rpartition(b"\0")[2].removeprefix(b"\xef\xbb\xbf").strip()


def _scan(file: BinaryIO, offsets: np.ndarray) -> bool:
    """Notes where each image's line starts. Returns whether the file is in order and clean."""
    clean, last, offset = True, -1, 0
    for number, line in enumerate(file, 1):
        content = _content(line)
        try:
            index = json.loads(content)["index"]
            offsets[index] = offset
            clean, last = clean and index > last and line == content + b"\n", index
        except (ValueError, TypeError, LookupError):
            if not b'{"index": '.startswith(content[:10]) or content.endswith(b"]}"):
                raise ValueError(f"line {number} of {file.name} is not a result") from None
            clean = False
        offset += len(line)
    return clean


def tidy(folder: Path, count: int) -> np.ndarray:
    """Puts results.jsonl in order, without lines that a kill cut short, a line at a time.

    Returns which of the `count` images are done, as bool [count].
    """
    path, offsets = folder / "results.jsonl", np.full(count, -1)
    with runs.lock(folder):
        if path.exists():
            with path.open("rb") as file:
                clean = _scan(file, offsets)
            if not clean:
                with files.replacing(path) as new, new.open("wb") as out, path.open("rb") as file:
                    for offset in offsets[offsets >= 0]:
                        file.seek(offset)
                        out.write(_content(file.readline()) + b"\n")
    done = offsets >= 0
    for index in map(int, np.flatnonzero(done)):
        image = folder / _name(index)
        done[index] = image.exists() and image.stat().st_size > 0
    return done


def write_npz(folder: Path, count: int, side: int) -> Path:
    """`arr_0`, uint8 [count,side,side,3], as the ADM evaluator reads it, an image at a time."""
    path = folder / "samples.npz"
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, side, side, 3)}
    with (
        files.replacing(path) as partial,
        zipfile.ZipFile(partial, "w") as archive,
        archive.open("arr_0.npy", "w", force_zip64=True) as array,
    ):
        np.lib.format.write_array_header_1_0(array, header)
        for index in range(count):
            image = images.read(folder / _name(index), side)
            if image is None:
                raise ValueError(f"delete {folder / _name(index)}, and run this again to redraw it")
            array.write(image.tobytes())
    return path
