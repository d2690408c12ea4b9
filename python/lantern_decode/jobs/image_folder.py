"""A run's images and its results.jsonl, which several processes may fill at once."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..engine.request import SAMPLING, Request
from ..engine.result import Result
from ..errors import BadValue
from ..io import files, images
from ..io.prompts import Entry
from .layouts import Flat, is_saved, read_image
from .run_folder import lock

RESULTS = "results.jsonl"
NPZ = "samples.npz"


def add(layout: Flat, index: int, entry: Entry, request: Request, result: Result) -> None:
    """The image is saved before its line, so a line means that the work is done."""
    layout.save(index, result.image)
    record: dict[str, Any] = {"index": index, "file": layout.file(index)}
    record["label" if isinstance(entry.prompt, int) else "prompt"] = entry.prompt
    optional = {
        "source_index": entry.source_index,
        "source_id": entry.source_id,
        "negative_prompt": request.negative_prompt,
        "truncated": result.truncated or None,
    }
    record |= {key: value for key, value in optional.items() if value is not None}
    record |= {key: getattr(request, key) for key in ("seed", *SAMPLING)}
    # The tokens come last, and `_scan` knows a whole line by their closing bracket.
    record |= {key: getattr(result, key) for key in ("steps", "relaxed", "tokens")}
    with lock(layout.folder), (layout.folder / RESULTS).open("ab+") as file:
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
    clean = True
    last = -1
    offset = 0
    for number, line in enumerate(file, 1):
        content = _content(line)
        try:
            index = json.loads(content)["index"]
            offsets[index] = offset
            clean = clean and index > last and line == content + b"\n"
            last = index
        except (ValueError, TypeError, LookupError):
            if not b'{"index": '.startswith(content[:10]) or content.endswith(b"]}"):
                raise BadValue(f"line {number} of {file.name} is not a result") from None
            clean = False
        offset += len(line)
    return clean


def tidy(layout: Flat, count: int) -> np.ndarray:
    """Puts results.jsonl in order, without lines that a kill cut short, a line at a time.

    Returns which of the `count` images are done, as bool [count].
    """
    path = layout.folder / RESULTS
    offsets = np.full(count, -1)
    with lock(layout.folder):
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
        done[index] = is_saved(layout.folder / layout.file(index))
    return done


def write_npz(layout: Flat, count: int, height: int, width: int) -> Path:
    """`arr_0`, uint8 [count,height,width,3], as the ADM evaluator reads it, an image at a time."""
    path = layout.folder / NPZ
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, height, width, 3)}
    with (
        files.replacing(path) as partial,
        zipfile.ZipFile(partial, "w") as archive,
        archive.open("arr_0.npy", "w", force_zip64=True) as array,
    ):
        np.lib.format.write_array_header_1_0(array, header)
        for index in range(count):
            image = read_image(layout.folder / layout.file(index))
            if image.size != (width, height):
                image = images.resize_for_fid(image, height, width)
            array.write(image.tobytes())
    return path
