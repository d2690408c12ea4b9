"""Prompts, labels and their settings from a file's records, and the choice of some of them."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import BadValue
from .columns import IDS, KNOWN, LABELS, SETTINGS, TEXTS, fold
from .records import read_records

T = TypeVar("T")

MAX_CHARACTERS = 100_000  # of one prompt

# Spreadsheets write 207 as 207.0 or 207,00. Three decimals could be a group of thousands.
_INTEGER = re.compile(r"([+-]?\d{1,30})([.,]00?)?")
_DECIMAL = re.compile(r"(?!\d+,\d{3}$)[+-]?\d{0,30}[.,]?\d{1,30}([eE][+-]?\d+)?")


class Entry(NamedTuple):
    prompt: int | str
    source_id: int | str | None = None  # what the file calls it
    source_index: int | None = None  # its place among the file's entries, from 0
    describes_image: bool = False  # if so, entries with one id are captions of one image
    settings: Mapping[str, Any] = {}  # its own keywords of `Request`
    record: Mapping[str, Any] | None = None  # its whole JSON object or row


def clean(value: Any, kind: type = str) -> Any:
    """A cell as a `kind` if it spells one, and "" if it is blank."""
    if isinstance(value, str):
        value = value.strip().strip("\u200b").strip()
        if kind is int and (digits := _INTEGER.fullmatch(value)):
            return int(digits[1])
        if kind is float and _DECIMAL.fullmatch(value):
            return float(value.replace(",", "."))
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return "" if value is None or value != value else value  # pandas writes NaN for a blank


def to_entry(record: Any, labelled: bool, column: str | None, settings: bool) -> Entry:
    """Its prompt is a label for a `labelled` model and otherwise text, and "" if it is blank."""
    given = record if isinstance(record, dict) else {column or "prompt": record}
    fields = {fold(key): value for key, value in given.items()}
    if sum(fold(key) in KNOWN for key in given) > len(KNOWN & fields.keys()):
        raise BadValue(f"names a field twice among {', '.join(given)[:200]}")
    # Beside a column that is not known, a class may be a mere category.
    names = LABELS + TEXTS if labelled else TEXTS + LABELS if fields.keys() <= KNOWN else TEXTS
    name = next((name for name in ([fold(column)] if column else names) if name in fields), None)
    prompt: Any = clean(fields.pop(name), int if labelled else str) if name else None
    class_number = not (labelled or column) and name in LABELS and str(prompt).isdecimal()
    if class_number or (prompt != "" and type(prompt) not in ((int,) if labelled else (int, str))):
        what = "label such as 207" if labelled else "prompt"
        found = f"{str(prompt)[:40]!r}, which is not one {what}" if name else f"no {column or what}"
        advice = f"; its columns are {', '.join(given)[:200]}, and --column names the one to read"
        raise BadValue(f"has {found}{advice if given is record else ''}")
    if len(str(prompt)) > MAX_CHARACTERS:
        raise BadValue(f"is past the limit of {MAX_CHARACTERS:,} characters")
    id_name = next((name for name in IDS if clean(fields.get(name)) != ""), None)
    source_id = clean(fields[id_name]) if id_name else None
    if id_name and type(source_id) is not int:
        source_id = re.sub(r"^(\d+)\.0$", r"\1", str(source_id))
    whole = given if given is record else None
    own = _settings(fields) if settings else {}
    return Entry(prompt, source_id, None, id_name == "imageid", own, whole)


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, keyword in SETTINGS.items():
        kind = {"seed": int, "top_k": int, "negative_prompt": str}.get(keyword, float)
        if name not in fields or (value := clean(fields[name], kind)) == "":
            continue
        if type(value) not in ((int, float) if kind is float else (kind,)):
            wanted = {int: "a whole number in plain digits", float: "a number", str: "text"}[kind]
            remedy = f"make it {wanted}, or rename the column if it is no setting"
            raise BadValue(f"has the {keyword} {str(value)[:40]!r}; {remedy}")
        if found.setdefault(keyword, value) != value:
            raise BadValue(f"gives {keyword} two values")
    return found


def read_prompts(
    path: Path,
    labelled: bool,
    column: str | None = None,
    encoding: str | None = None,
    settings: bool = True,  # whether an entry's own are read
) -> list[Entry]:
    """The entries of a file or folder. A warning names those that are skipped or repeated."""
    entries = []
    notes: dict[str, list[int]] = {}
    seen = set()
    wanted = (fold(column),) if column else TEXTS + LABELS
    for index, record in enumerate(read_records(path, wanted, encoding)):
        try:
            entry = to_entry(record, labelled, column, settings)
        except BadValue as error:
            raise BadValue(f"entry {index + 1} of {path} {error}") from None
        prompt = entry.prompt
        if prompt == "":
            notes.setdefault("skipped for want of a prompt", []).append(index + 1)
            continue
        if isinstance(prompt, str) and not prompt.isascii():
            import ftfy  # here, so that commands which read no prompts run without it

            prompt = ftfy.fix_encoding(ftfy.fixes.fix_surrogates(prompt))
        if prompt != entry.prompt:
            notes.setdefault("repaired from a wrong encoding (as in cafÃ©)", []).append(index + 1)
        if (request := (prompt, *entry.settings.items())) in seen and not labelled:
            notes.setdefault("repeats an earlier prompt", []).append(index + 1)
        seen.add(request)
        entries.append(entry._replace(prompt=prompt, source_index=index))
    if not entries:
        raise BadValue(f"{path} holds no prompts")
    for what, numbers in notes.items():
        more = f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else ""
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
