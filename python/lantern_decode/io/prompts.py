"""Prompt files: text, CSV, TSV, a JSON list, JSON lines or COCO captions."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

COLUMNS = ("prompt", "prompts", "caption", "text", "label")


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = data.decode("utf-16")
        else:
            try:
                text = data.decode("utf-8-sig")
            except UnicodeDecodeError:
                text = data.decode("cp1252")  # what Excel and Notepad once saved
    except UnicodeDecodeError:
        text = "\0"
    if re.search(r"[\x00-\x08\x0e-\x19]", text):
        raise ValueError(f"{path} is not a text file")
    return re.sub(r"\r\n?", "\n", text)


def _table(text: str, wanted: Collection[str]) -> list[dict[str, str]]:
    text = re.sub(r"\A\s*(sep=.\n)?", "", text)
    header = text.partition("\n")[0]
    for separator in sorted("\t,;|", key=header.count, reverse=True):
        names = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
        names = [name.strip().lower() for name in names]
        if set(names) & set(wanted):
            break
    else:
        raise ValueError(f"its header has no column named {' or '.join(wanted)}")
    body = text.partition("\n")[2]
    if len(names) == 1 and not re.search(r'^"', body, re.MULTILINE):
        return [{names[0]: line} for line in body.split("\n")]  # a comma is part of the prompt
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    try:
        rows = list(csv.reader(io.StringIO(body), strict=True, **options))
    except csv.Error:
        if separator != "\t":
            raise
        # Files such as PartiPrompts never quote, so a quotation mark there is text.
        rows = list(csv.reader(io.StringIO(body), quoting=csv.QUOTE_NONE, **options))
    for number, row in enumerate(rows, 1):
        if any(cell.strip() for cell in row[len(names) :]):
            raise ValueError(f"row {number} has more fields than the header; quote its text")
    return [dict(zip(names, row + [""] * len(names), strict=False)) for row in rows]


def _json_lines(text: str) -> list[Any]:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number} column {error.colno}") from None
    return records


def read_records(path: Path, wanted: Collection[str] = COLUMNS) -> list[Any]:
    """A line, a JSON value or a table's row for each entry. A table needs a `wanted` column."""
    text, kind = read_text(path), path.suffix.lower()
    try:
        if kind in (".csv", ".tsv"):
            return _table(text, wanted)
        if kind == ".jsonl":
            return _json_lines(text)
        if kind != ".json":
            return text.split("\n")
        value = json.loads(text)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    records = value.get("annotations") if isinstance(value, dict) else value
    if not isinstance(records, list):
        raise ValueError(f"{path} must hold a JSON list or COCO captions")
    return records


def as_prompt(record: Any, labelled: bool) -> int | str:
    """The record's label for a `labelled` model, or else its text, which is "" if it is blank."""
    if isinstance(record, dict):
        fields = {str(key).lower(): value for key, value in record.items()}
        names = ("label", *COLUMNS) if labelled else COLUMNS
        record = next((fields[name] for name in names if name in fields), None)
    if isinstance(record, bool) or not isinstance(record, (int, str)):
        raise ValueError(f"holds no {' or '.join(COLUMNS)}")
    if isinstance(record, int):
        return record
    text = record.strip()
    return int(text) if labelled and re.fullmatch(r"-?\d+", text) else text


def read_prompts(path: Path, labelled: bool) -> list[int | str]:
    prompts = []
    for number, record in enumerate(read_records(path), 1):
        try:
            prompts.append(as_prompt(record, labelled))
        except ValueError as error:
            raise ValueError(f"entry {number} of {path} {error}") from None
    prompts = [prompt for prompt in prompts if prompt != ""]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts
