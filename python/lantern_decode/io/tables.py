"""Tables as spreadsheets and scripts save them: any separator, with title rows above the header."""

import csv
import io
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ..errors import BadValue
from .columns import KNOWN, fold

_TITLE_LINES = 20  # the most that may stand above a header
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
BLANK = re.compile(r'[\s,;|]*|[-=:+|\s]{3,}|"?sep=."?')  # with Markdown's dashes and Excel's hint


class Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]


def _split(text: str, separator: str, **options: Any) -> list[list[str]]:
    stream = io.StringIO(text)
    return list(csv.reader(stream, delimiter=separator, skipinitialspace=True, **options))


def find_header(lines: list[str], wanted: Collection[str], *, expected: bool) -> Header | None:
    """The line that names a `wanted` column. Unless a table is `expected`, it may be a prompt."""
    top = [(n, x[:10_000]) for n, x in enumerate(lines[:_TITLE_LINES]) if not BLANK.fullmatch(x)]
    likely = None  # the first such line, which may yet prove to be a title
    for place, (number, line) in enumerate(top):
        separator = max("\t,;|", key=line.count)
        names = [name.strip() for name in _split(line.rstrip("| "), separator)[0]]
        folded = {fold(name) for name in names if name}
        if folded.isdisjoint(wanted):
            continue
        header = Header(number, separator if len(names) > 1 else _NO_SEPARATOR, names)
        plain = len(folded & KNOWN) > 1 or "prompt" in folded or "caption" in folded
        sure = folded <= KNOWN if ", " in line else plain  # "a poster, caption, red" is a prompt
        fits = expected or all(separator in below for _, below in top[place + 1 : place + 2])
        if len(folded) > 1 and ((sure and fits) or separator == "\t"):
            return header
        titled = place == 1 and fold(top[0][1]).strip(",;|") in ("prompts", "captions")
        first = likely is None and (expected or place == 0)
        if (first or (titled and ", " not in line)) and (expected or len(folded) == 1):
            likely = header
    return likely


def read_rows(lines: list[str], header: Header, is_csv: bool) -> list[dict[str, str]]:
    """Each row below the header that is not blank, by its columns' names."""
    _, separator, names = header
    if twice := [name for name in KNOWN if [*map(fold, names)].count(name) > 1]:
        raise BadValue(f"it has more than one column named {twice[0]}")
    body = "\n".join(lines[header.line + 1 :])
    try:
        rows = _split(body, separator, strict=True)
        if separator == "\t" and any("\n" in x and "\t" in x for row in rows for x in row):
            raise csv.Error("stray quotation marks join rows")
    except csv.Error as error:
        if separator in ",;|":
            raise BadValue(f"a quotation mark is stray, or a cell too long: {error}") from None
        rows = _split(body, separator, quoting=csv.QUOTE_NONE)  # many such files never quote
    # A quoted cell may have several lines, unless they look like rows.
    mark = re.escape(separator)
    joint = "\n" if separator == _NO_SEPARATOR and not is_csv else rf"\n\d+{mark}\D|{mark}\d+\n"
    if any("\n" in cell and re.search(joint, cell) for row in rows for cell in row):
        raise BadValue("its quotation marks may or may not join lines; save it as JSON")
    rows = [row for row in rows if not BLANK.fullmatch(" ".join(row))]
    for number, row in enumerate(rows, 1):
        if "".join(row[len(names) :]).strip():
            raise BadValue(f"row {number} has more fields than the header; quote its text")
        is_total = re.fullmatch(r"(?i)((grand )?totals?:?|sum)\t[\d\s.,%]*", "\t".join(row))
        if [cell.strip() for cell in row] == names or (is_total and number == len(rows)):
            raise BadValue(f"row {number} is a total or a second header; delete it")
    return [dict(zip(names, row + [""] * len(names), strict=False)) for row in rows]
