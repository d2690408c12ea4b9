"""Prompts and labels from a file's records, and the choice of some of them."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ftfy

T = TypeVar("T")

_TEXTS = ("prompt", "prompts", "caption", "captions", "text")
_LABELS = ("label", "labels", "class_id", "class")
_IDS = ("image_id", "id", "item_id", "prompt_id", "file_name")
COLUMNS = (*_TEXTS, *_LABELS)


class Entry(NamedTuple):
    prompt: int | str
    source_id: int | str | None = None  # what the file calls it
    describes_image: bool = False  # if so, entries with one id are captions of one image


def _clean(value: Any, labelled: bool) -> int | str:
    if value is None or value != value:  # pandas writes NaN for a blank
        return ""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, (int, str)):
        raise ValueError(f"is not one prompt or label, but {str(value)[:40]}")
    if isinstance(value, int):
        return value
    text = value.strip().strip("\u200b").strip()
    # Spreadsheets also write 207 as 207.0, 207,00 and 2.07E+02.
    if labelled and re.fullmatch(r"[+-]?\d+(,0{1,2}|\.\d*)?([eE]\+?0?\d)?", text):
        number = float(text.replace(",", "."))
        return int(number) if number.is_integer() else text
    return text


def _choices(record: Any, labelled: bool) -> list[int | str]:
    """What the record's columns of the right kind hold, the preferred one first."""
    if not isinstance(record, dict):
        return [_clean(record, labelled)]
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    for names in (_LABELS, _TEXTS) if labelled else (_TEXTS, _LABELS):
        if values := [fields[name] for name in names if name in fields]:
            first = _clean(values[0], labelled)
            return [first] if first != "" else [_clean(value, labelled) for value in values]
    raise ValueError("holds no prompt, caption, text or label")


def as_prompt(record: Any, labelled: bool) -> int | str:
    """The record's label for a `labelled` model, or else its text, which is "" if it is blank."""
    return next((value for value in _choices(record, labelled) if value != ""), "")


def is_blank(record: Any) -> bool:
    """An empty line or row, as opposed to an entry that lacks its prompt."""
    values = record.values() if isinstance(record, dict) else [record]
    return all(isinstance(value, str) and not value.strip() for value in values)


def _entry(record: Any, prompt: int | str) -> Entry:
    fields = {str(k).lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    for name in _IDS:
        if isinstance(found := fields.get(name), (int, str)) and str(found).strip():
            return Entry(
                prompt, found.strip() if isinstance(found, str) else found, name == _IDS[0]
            )
    return Entry(prompt)


def to_entries(records: list[Any], labelled: bool, path: Path) -> list[Entry]:
    """The prompts in the records of the file `path`. Whatever was not read as it stood is named."""
    entries, notes = [], dict[str, list[int]]()
    for number, record in enumerate(records, 1):
        if is_blank(record):
            continue
        try:
            preferred, prompt = _choices(record, labelled)[0], as_prompt(record, labelled)
        except ValueError as error:
            raise ValueError(f"entry {number} of {path} {error}") from None
        if prompt == "":
            notes.setdefault("skipped for want of a prompt", []).append(number)
            continue
        if preferred == "":
            notes.setdefault("read from another column, the first being blank", []).append(number)
        if isinstance(record, dict) and record.get("negative_prompt"):
            notes.setdefault("negative_prompt not read; give --negative-prompt", []).append(number)
        if isinstance(prompt, str) and not prompt.isascii():
            prompt, saved = ftfy.fix_encoding(ftfy.fixes.fix_surrogates(prompt)), prompt
            if prompt != saved:
                notes.setdefault("repaired from a wrong encoding (as in cafÃ©)", []).append(number)
        entries.append(_entry(record, prompt))
    if not entries:
        raise ValueError(f"{path} holds no prompts")
    for what, numbers in notes.items():
        more = f" and {len(numbers) - 1} more" if len(numbers) > 1 else ""
        warnings.warn(f"{path}: {what}: entry {numbers[0]}{more}", stacklevel=2)
    return entries


def one_caption_an_image(entries: Sequence[Entry]) -> list[Entry]:
    """Keeps the first of the captions that share an image id, as COCO's do in fives."""
    first: dict[object, Entry] = {}
    for number, entry in enumerate(entries):
        first.setdefault(str(entry.source_id) if entry.describes_image else number, entry)
    return list(first.values())


def spread(items: Sequence[T], count: int) -> list[T]:
    """`count` items: whole turns through them, then the rest at even steps."""
    turns, rest = divmod(count, len(items))
    return list(items) * turns + [items[i * len(items) // rest] for i in range(rest)]


def cycle(items: Sequence[T], count: int) -> list[T]:
    """`count` items from the first on, as run folders of format 1 chose them."""
    return [items[i % len(items)] for i in range(count)]
