"""A file's entries, whatever its form: lines, a table's rows, JSON values, or a folder's files."""

import csv
import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import BadValue
from . import tables
from .columns import KNOWN, SETTINGS, fold
from .text import MAX_BYTES, read_text

MAX_ENTRIES = 2_000_000
MAX_VALUES = 20_000_000  # a table's cells, or JSON's values
MAX_DEPTH = 64

_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines")
_STRING = r'"(\\.|[^"\\])*"'
_JSON_START = re.compile(rf"\s*(\[\s*)?\{{\s*{_STRING}\s*:|\s*\[\s*{_STRING}\s*(,|\]\s*\Z)")
_MARKUP = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm", ".rtf", ".ipynb", ".py", ".tex")
_MARKUP_START = r"(?im)\A\s*(\{\\rtf|<\?xml|<!doctype|<html|version https://git-lfs)|^(```|~~~)"
_HEADING = "(prompt|caption|text|label|description)s?"
_UNDERLINE = re.compile(r"[\s|:+]*[-=]{3}[-=\s|:+]*$")
_NOT_PROMPTS = {  # what a line of plain text may be instead
    "a header": rf"\A([\w,;|]*[_,;|] ?)?{_HEADING}([_,;|][\w,;|]*)?$|^prompt$",
    "a setting": r"^negative[ _]prompt:",
    "a comment": r"^#+ ",
    "part of a list": r"\A\[?\s*[\[{]\s*'|^([-*•]|\d+[.)]) .*\n([-*•]|\d+[.)]) ",
    "part of a table": r"\A.*\t|^.*\t.*\n.*\t|^\d+[,;|]\D.*\n\d+[,;|]\D",
    "a table's row for an image": r"\A\S+\.(jpe?g|png|webp)\b",
    "a table's quoted cell": r'^"(?=.*(,|"").*")([^"\n]|"")*",?$',
}


def _limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise BadValue(f"it is past the limit of {limit:,} {unit}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise BadValue(f"the key {key[:40]!r} stands twice in one object")
    return found


def _members(value: Any) -> list[Any]:
    return [*value.values()] if isinstance(value, dict) else value if type(value) is list else []


def _json_values(text: str) -> list[Any]:
    """One value, or one after another as in JSON lines."""
    _limit(sum(map(text.count, ",[{")), MAX_VALUES, "values")  # before parsing takes the memory
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    values: list[Any] = []
    end = 0
    try:
        while start := re.compile(r"\S").search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
            _limit(len(values), MAX_ENTRIES, "entries")
        level = values
        for _ in range(MAX_DEPTH):
            level = [member for value in level for member in _members(value)]
    except json.JSONDecodeError as error:
        raise BadValue(f"line {error.lineno} is not JSON: {error.msg}") from None
    except RecursionError:
        level = [None]
    if level:
        raise BadValue(f"it is nested past the limit of {MAX_DEPTH} levels")
    return values


def _holds_entries(values: list[Any], wanted: Sequence[str]) -> bool:
    return any(fold(key) in wanted for x in values if isinstance(x, dict) for key in x)


def _unwrap(value: dict[str, Any], wanted: Sequence[str]) -> list[Any]:
    """The entries in a file's one JSON object."""
    keys = {fold(key): key for key in value}
    key = next((keys[name] for name in wanted if name in keys), None)
    if key and not isinstance(value[key], (list, dict)):
        if fold(key) == "text" and len(wanted) > 1 and len(KNOWN & {*keys}) == 1 < len(keys):
            raise BadValue(f"any of {', '.join(value)[:200]} could hold prompts; give --column")
        return [value]
    lists = [x for x in value.values() if isinstance(x, list) and _holds_entries(x[:1], wanted)]
    if key is None and len(lists) == 1:  # such as COCO's annotations
        return lists[0]
    objects = [x for x in value.values() if isinstance(x, dict)]
    if len(objects) == len(value) and _holds_entries(objects, wanted):  # MJHQ
        return [{"id": name} | entry for name, entry in value.items()]
    if key is None:
        are_fields = len(wanted) == 1 or any(k in KNOWN or "prompt" in k for k in keys)
        # Keys of several words may be the prompts, with their categories for values.
        are_ids = not are_fields and not all(" " in k for k in value)
        by_ids = are_ids and all(isinstance(x, str) for x in value.values())
        return [{"id": k, wanted[0]: x} for k, x in value.items()] if by_ids else [value]
    # A table by columns: lists of one length, or as pandas writes it, objects with the same keys.
    alike = {k: x for k, x in value.items() if type(x) is type(value[key])}
    cells = {k: x if isinstance(x, dict) else dict(enumerate(x)) for k, x in alike.items()}
    columns = [k for k in cells if cells[k].keys() == cells[key].keys()]
    sure = isinstance(value[key], dict) or fold(key) == "prompt" or len(KNOWN & {*keys}) > 1
    if len(cells) > 1 and len(wanted) > 1 and not (sure and len(columns) == len(cells)):
        raise BadValue(f"any of {', '.join(cells)[:200]} could hold prompts; give --column")
    shared = {k: x for k, x in value.items() if fold(k) in SETTINGS}
    rows = ({k: cells[k][index] for k in columns} for index in cells[key])
    return [shared | (row[key] if isinstance(row[key], dict) else row) for row in rows]


def _parse(text: str, path: Path, wanted: Sequence[str]) -> list[Any]:
    suffix = path.suffix.lower()
    if suffix in _MARKUP or re.search(_MARKUP_START, text[:10_000]):
        raise BadValue("it is markup, or has Markdown's ```; save it as plain text, CSV or JSON")
    if suffix != ".json":
        _limit(text.count("\n"), MAX_ENTRIES, "lines")
    if suffix in _JSON or _JSON_START.match(text[:200_000]):
        values = _json_values(text)
        if len(values) == 1 and isinstance(values[0], dict):
            return _unwrap(values[0], wanted)
        return values[0] if len(values) == 1 and isinstance(values[0], list) else values
    _limit(sum(map(text.count, "\t,;|")), MAX_VALUES, "cells")
    lines = text.split("\n")
    expected = suffix in (".csv", ".tsv") or len(wanted) == 1
    if header := tables.find_header(lines, wanted, expected=expected):
        _limit(len(lines) * len(header.names), MAX_VALUES, "cells")
        if titles := [x for x in lines[: header.line] if not tables.BLANK.fullmatch(x)]:
            message = f"{path}: line {header.line + 1} is the header, so the lines above it"
            warnings.warn(f"{message} are skipped, from {titles[0][:40]!r}", stacklevel=2)
        return tables.read_rows(lines, header, suffix == ".csv")
    underlines = [n for n, line in enumerate(filter(str.strip, lines)) if _UNDERLINE.match(line)]
    lines = [line.strip() for line in lines if not tables.BLANK.fullmatch(line)]
    if expected and lines:
        sought = wanted[0] if len(wanted) == 1 else "prompt, caption or label; give --column"
        raise BadValue(f"it begins {' / '.join(lines[:2])[:500]!r}, with no column named {sought}")
    starts = "\n".join(line[:500] for line in lines)
    doubts = _NOT_PROMPTS | ({"a header": r"\A"} if underlines == [1] else {})
    for what, pattern in doubts.items():
        if found := re.search(f"(?im)^(?:{pattern}).*", starts):
            remedy = "give a table's --column, or put the line 'prompt' above lines of prompts"
            raise BadValue(f"{found[0][:60]!r} could be a prompt or {what}; {remedy}")
    return lines


def _folder(path: Path, encoding: str | None) -> list[Any]:
    """An entry a .txt file, as in DPG-Bench, with 2.txt before 10.txt."""

    def order(file: Path) -> list[Any]:
        parts = re.split(r"(\d+)", file.name)
        return [(int(part), part) if i % 2 else part for i, part in enumerate(parts)]

    found = [f for f in path.iterdir() if f.suffix.lower() == ".txt" and f.name[0] != "."]
    _limit(sum(file.stat().st_size for file in found), MAX_BYTES, "bytes")
    records = [{"id": f.stem, "text": read_text(f, encoding)} for f in sorted(found, key=order)]
    if 2 * sum("\n" in record["text"].strip() for record in records) > len(records):
        raise BadValue("a file there is one prompt, yet most have several lines; name one file")
    return records


def read_records(path: Path, wanted: Sequence[str], encoding: str | None = None) -> list[Any]:
    """A line, a JSON value or a table's row for each entry. A table needs a `wanted` column."""
    text = None if path.is_dir() else read_text(path, encoding)
    try:
        records = _folder(path, encoding) if text is None else _parse(text, path, wanted)
        _limit(len(records), MAX_ENTRIES, "entries")
    except (ValueError, csv.Error) as error:
        raise BadValue(f"cannot read {path}: {error}") from None
    return records
