"""A file's entries, whatever its form: lines, a table's rows, JSON values, or a folder's files."""

import csv
import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from . import tables
from .text import read_text

_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines")
_MARKUP = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm", ".rtf", ".ipynb", ".py", ".tex")
_MARKUP_START = re.compile(
    r"\s*(\{\\rtf|<\?xml|<!doctype|<html|%PDF|version https://git-lfs)", re.I
)
_STRING = r'"(\\.|[^"\\])*"'
_JSON_START = re.compile(rf"\s*(\[\s*)?\{{\s*{_STRING}\s*:|\s*\[\s*{_STRING}\s*(,|\]\s*\Z)")
_LITERAL_START = re.compile(r"\s*(\[\s*)?[\[{]\s*'")  # as Python prints a list or a dict
_MARKED_LINE = re.compile(r'\s*([-*•]|\d+[.)])\s|#+ |".*(,|"").*"$')  # the last as Excel quotes
_SPACE = re.compile(r"\s*")


def _transposed(fields: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """The rows of a table that is stored by columns, as pandas does, with `name` among them."""
    columns = {k: list(v.values()) if isinstance(v, dict) else v for k, v in fields.items()}
    if len(columns) < 2 or any(type(field) is not type(fields[name]) for field in fields.values()):
        return []
    if not isinstance(cells := columns[name], list) or any(isinstance(x, dict) for x in cells):
        return []
    if any(len(column) != len(cells) for column in columns.values()):
        return []
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _unwrap(value: Any, path: Path, wanted: Collection[str]) -> list[Any]:
    """The entries in a file's one JSON value."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    fields = {key.lower(): field for key, field in value.items()}
    if path.suffix.lower() != ".json" and any(isinstance(fields.get(x), str) for x in wanted):
        return [value]  # JSON lines with one line
    for name in ("annotations", *wanted):  # COCO, {"prompts": [...]}, or a single entry
        if name in fields:
            if rows := _transposed(fields, name):
                return rows
            nested = isinstance(fields[name], (list, dict))
            return _unwrap(fields[name], path, wanted) if nested else [value]
    if all(isinstance(field, dict) for field in value.values()):  # MJHQ: entries by their ids
        return [{"id": key} | field for key, field in value.items()]
    lists = [key for key, field in value.items() if isinstance(field, list)]
    if len(lists) == 1:
        warnings.warn(f"{path}: its list {lists[0]!r} was taken as the entries", stacklevel=2)
        return value[lists[0]]
    if all(isinstance(field, str) for field in value.values()):
        warnings.warn(f"{path}: its keys were taken as ids, and its values as text", stacklevel=2)
        return [{"id": key, "text": field} for key, field in value.items()]
    raise ValueError("it must hold a JSON list, entries by their ids, or COCO captions")


def _json(text: str, path: Path, wanted: Collection[str]) -> list[Any]:
    """One value, or one after another as in JSON lines."""
    decoder, values, end = json.JSONDecoder(), [], 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = text.count("\n", 0, min(error.pos, len(text.rstrip()))) + 1
            raise ValueError(f"line {where} is not JSON: {error.msg}") from None
        values.append(value)
    return _unwrap(values[0], path, wanted) if len(values) == 1 else values


def _folder(path: Path, encoding: str | None) -> list[Any]:
    """An entry a .txt file, as in DPG-Bench, with 2.txt before 10.txt."""

    def order(file: Path) -> list[Any]:
        parts = re.split(r"(\d+)", file.name)
        return [(int(part), part) if i % 2 else part for i, part in enumerate(parts)]

    found = [f for f in path.iterdir() if f.suffix.lower() == ".txt" and f.name[0] != "."]
    texts = [(file, read_text(file, encoding)) for file in sorted(found, key=order)]
    if long := [file for file, text in texts if "\n" in text.strip()]:
        message = f"each file in {path} is one prompt, even {long[0].name} with its several lines"
        warnings.warn(f"{message}; name a file to read a prompt a line", stacklevel=2)
    return [{"id": file.stem, "text": text} for file, text in texts]


def _doubtful(lines: list[str], wanted: Collection[str]) -> str | None:
    """A line that suggests a table, a list or code, in a file that is read a prompt a line."""
    first = next((line for line in lines if line.strip()), "")
    cells = [cell.strip(' "').lower() for cell in re.split("[,;|]", first)]
    header = set(cells) & set(wanted) and not any(" " in cell for cell in cells)
    if header or _LITERAL_START.match("".join(lines[:3])):
        return first
    return next((line for line in lines if "\t" in line.strip() or _MARKED_LINE.match(line)), None)


def _parse(text: str, path: Path, wanted: Collection[str]) -> list[Any]:
    kind = path.suffix.lower()
    if kind in _MARKUP or _MARKUP_START.match(text):
        raise ValueError("it is markup; save it as plain text, CSV or JSON")
    if kind in _JSON or _JSON_START.match(text):
        return _json(text, path, wanted)
    lines, expected = text.split("\n"), kind in (".csv", ".tsv")
    if header := tables.find_header(lines, wanted, expected=expected):
        if not expected and len(header.names) == 1:
            warnings.warn(f"{path}: {header.names[0]!r} was taken as a header", stacklevel=2)
        return tables.read_table(path, lines, header, wanted)
    if expected:
        raise ValueError(f"its header has no column named {' or '.join(wanted)}")
    if line := _doubtful(lines, wanted):
        message = f"each whole line of {path} was taken as a prompt, even {line[:40]!r}"
        warnings.warn(f"{message}; a table needs a header and a .csv or .tsv name", stacklevel=2)
    return lines


def read_records(path: Path, wanted: Collection[str], encoding: str | None = None) -> list[Any]:
    """A line, a JSON value or a table's row for each entry. A table needs a `wanted` column."""
    if path.is_dir():
        return _folder(path, encoding)
    text = read_text(path, encoding)
    try:
        return _parse(text, path, wanted)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
