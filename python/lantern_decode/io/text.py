"""From a file's bytes to its text."""

import codecs
import re
from pathlib import Path

from ..errors import BadValue

MAX_BYTES = 256 * 2**20

# UTF-32's mark comes before UTF-16's, with which it begins.
_MARKS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")]
_MARKS += [(codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
_MARKS += [(codecs.BOM_UTF8, "utf-8")]
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet, document or archive (xlsx, xls, docx, zip)",
    rb"PAR1[\0\x15]|ARROW1\0|\xff{4}": "a Parquet or Arrow table",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed (gzip, bzip2, xz or zstd)",
    rb"\x93NUMPY|\x80[\x02-\x05]|SQLite format 3": "a NumPy array, pickle or SQLite database",
    rb"%PDF|\x89PNG|\xff\xd8\xff": "a PDF or a picture",
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text, with \\n for line ends. A byte-order mark outranks `encoding`, and that UTF-8."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadValue(f"{path} is past the limit of {MAX_BYTES // 2**20} MB; split it")
    if kinds := [kind for start, kind in _NOT_TEXT.items() if re.match(start, data)]:
        raise BadValue(f"{path} is {kinds[0]}, not text; save its rows as CSV or JSON")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), encoding or "utf-8")
    try:
        # Joined files have marks in the middle, and a crash or DOS leaves padding at the end.
        text = data.decode(encoding).replace("\ufeff", "").rstrip("\0\x1a")
    except UnicodeDecodeError as error:
        text = data[: error.start].decode(encoding, "replace") + "\0"  # to be refused below
    except (UnicodeError, LookupError):  # as from punycode, or a name that is no codec
        raise BadValue(f"{path} cannot be read as {encoding}; save it as UTF-8") from None
    text = re.sub(r"\r\r?\n|\r", "\n", text)
    if control := re.search(r"[\0-\x08\x0e-\x1a]|\x1b\$", text):  # as in UTF-16 and ISO-2022
        line = text.count("\n", 0, control.start()) + 1
        raise BadValue(
            f"line {line} of {path} has a byte that is not {encoding} text; save the file as "
            "UTF-8, or give its --encoding, such as cp1252, mac_roman, gbk or utf-16-le"
        )
    return text
