"""A folder of generated images and results.jsonl, which several processes may fill at once."""

import json
import os
from pathlib import Path
from typing import Any

from ..decoder import Result
from . import files, images, runs

OUTPUTS = ("results.jsonl", "[0-9][0-9][0-9][0-9][0-9]*.png")


def add(folder: Path, indices: list[int], results: list[Result]) -> None:
    """Each image is saved before its line, so a line means that the work is done."""
    lines = []
    for index, result in zip(indices, results, strict=True):
        name = f"{index:05}.png"
        images.save(result.image, folder / name)
        record: dict[str, Any] = {"index": index, "file": name}
        record["label" if isinstance(result.prompt, int) else "prompt"] = result.prompt
        record |= {key: getattr(result, key) for key in ("seed", "steps", "relaxed", "tokens")}
        lines.append(json.dumps(record).encode() + b"\n")
    with runs.lock(folder), (folder / "results.jsonl").open("ab+") as file:
        file.seek(max(0, file.tell() - 1))
        torn = file.read(1) not in (b"", b"\n")  # another process was killed mid-line
        file.write(b"\n" * torn + b"".join(lines))
        file.flush()
        os.fsync(file.fileno())


def tidy(folder: Path) -> dict[int, dict[str, Any]]:
    """Puts results.jsonl in order, without lines that a kill cut short. Returns them by index."""
    path, records = folder / "results.jsonl", {}
    with runs.lock(folder):
        if not path.exists():
            return {}
        before = path.read_bytes()
        for number, line in enumerate(before.splitlines(), 1):
            try:
                record = json.loads(line)
                records[int(record["index"])] = record
            except (ValueError, TypeError, KeyError):
                cut = b'{"index": '.startswith(line.strip()[:10]) and not line.endswith(b"}")
                if not cut:
                    raise ValueError(f"line {number} of {path} is not a result") from None
        after = "".join(json.dumps(records[index]) + "\n" for index in sorted(records))
        if after.encode() != before:
            files.write_text(path, after)
    return records
