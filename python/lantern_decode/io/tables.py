"""Tables as spreadsheets and scripts save them: any separator, with title rows above the header."""

import csv
import io
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

_TITLE_LINES = 20  # the most that may stand above a header
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text


class Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]


def _split(text: str, separator: str, quoted: bool = True, strict: bool = False) -> list[list[str]]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    options = {"delimiter": separator, "skipinitialspace": True, "strict": strict}
    return list(csv.reader(io.StringIO(text), quoting=quoting, **options))  # type: ignore


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _as_header(lines: list[str], number: int, wanted: Collection[str]) -> Header | None:
    line = lines[number][:10_000]
    for separator in sorted("\t,;|", key=line.count, reverse=True):
        names = [name.strip().lower() for row in _split(line, separator) for name in row]
        if set(names) & set(wanted):
            return Header(number, separator if len(names) > 1 else _NO_SEPARATOR, names)
    return None


def _beyond_doubt(header: Header, lines: list[str]) -> bool:
    """Whether it heads columns, and is no prompt such as "a poster, text, red"."""
    if header.separator == "\t":
        return True
    if _filled(header.names) < 2 or header.separator + " " in lines[header.line]:
        return False
    rows = _split("\n".join(lines[header.line + 1 :][:50]), header.separator)
    fits = [len(row) == len(header.names) for row in rows if _filled(row)]
    return 2 * sum(fits) > len(fits)


def find_header(lines: list[str], wanted: Collection[str], *, expected: bool) -> Header | None:
    """The line that names a `wanted` column. Unless a table is `expected`, it must be plain."""
    used = [n for n, line in enumerate(lines[:_TITLE_LINES]) if line.strip(" \t,;|")]
    found = [header for n in used if (header := _as_header(lines, n, wanted))]
    if not found:
        return None
    first, alone = found[0], _filled(found[0].names) == 1
    if expected and not alone:
        return first
    # A name alone on its line may be a title, such as "Prompts", above the real header.
    sure = [h for h in found if _filled(h.names) > 1 and _beyond_doubt(h, lines)]
    if not expected:  # below other lines of a text file, "logo,text" is more likely a prompt
        sure = [h for h in sure if h.line == used[0] or h.separator == "\t" or "prompt" in h.names]
    if sure:
        return sure[0]
    if alone and [h.line for h in found[:2] if _filled(h.names) == 1] == used[:2]:
        return found[:2][-1]
    return first if expected or (alone and first.line == used[0]) else None


def _rows(path: Path, body: str, header: Header) -> list[list[str]]:
    """Many tab-separated files never quote, so a quotation mark there may be text."""
    one_column = header.separator == _NO_SEPARATOR
    tabs = header.separator == "\t" or (one_column and path.suffix.lower() != ".csv")
    try:
        rows = _split(body, header.separator, strict=True)
    except csv.Error:
        if not (tabs or one_column):
            raise
        return _split(body, header.separator, quoted=False)
    joined = [cell for row in rows for cell in row if "\n" in cell]
    if not joined:
        return rows
    opening = joined[0].partition("\n")[0][:40]
    if tabs and (one_column or any("\t" in cell for cell in joined)):
        if one_column:
            message = f"{path}: the quotation mark before {opening!r} was read as text"
            warnings.warn(f"{message}; for text of several lines, use CSV or JSON", stacklevel=2)
        return _split(body, header.separator, quoted=False)
    message = f"{path}: quotation marks join several lines into the one cell that starts"
    warnings.warn(f"{message} {opening!r}", stacklevel=2)
    return rows


def read_table(
    path: Path, lines: list[str], header: Header, wanted: Collection[str]
) -> list[dict[str, str]]:
    """Each row below the header, by its columns' names in lower case."""
    names, above = header.names, lines[: header.line]
    if titles := [x for x in above if x.strip(" \t,;|") and not re.fullmatch(r'"?sep=."?', x)]:
        message = f"{path}: line {header.line + 1} was taken as the header, so the lines above"
        warnings.warn(f"{message} it were skipped, from {titles[0][:40]!r}", stacklevel=2)
    for name in wanted:
        if names.count(name) > 1:
            raise ValueError(f"it has more than one column named {name}")
    records, rows = [], _rows(path, "\n".join(lines[header.line + 1 :]).rstrip("\n"), header)
    last = rows[-1][0].strip() if rows and rows[-1] else ""
    if names[0] not in wanted and re.fullmatch(r"(grand )?totals?:?|sum", last, re.IGNORECASE):
        warnings.warn(f"{path}: its last row, {last!r}, was skipped", stacklevel=2)
        rows.pop()
    for number, row in enumerate(rows, 1):
        if _filled(row[len(names) :]):
            raise ValueError(f"row {number} has more fields than the header; quote its text")
        repeated = len(names) > 1 and [cell.strip().lower() for cell in row] == names
        cells = [] if repeated else row  # joined files repeat their header
        records.append(dict(zip(names, cells + [""] * len(names), strict=False)))
    return records
