"""From a file's bytes to its text."""

import codecs
import re
import warnings
from pathlib import Path

import chardet

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_WESTERN = "cp1252"  # what Excel and Notepad once saved
_PUNCTUATION = "…‘’“”•–—«»\xa0".encode(_WESTERN)
# An accented letter before punctuation, as in “CAFÉ”, is also UTF-8 for some rare character. Â, Ã
# and Å are left out, since they begin common ones.
_BY_CHANCE = re.compile(rb"[\xc4\xc6-\xef][%s]+" % _PUNCTUATION)


def _guess(data: bytes) -> str:
    """The likeliest encoding of bytes that have no mark and are not clean UTF-8."""
    if b"\0" in data:  # UTF-16 if there are many, and otherwise no text at all
        even, odd = data[::2].count(0), data[1::2].count(0)  # a detector errs on the byte order
        return "utf-8" if 3 * (even + odd) <= len(data) else f"utf-16-{'b' if even > odd else 'l'}e"
    # Other scripts come in runs. A few lone accents tell a detector nothing, and it errs on them.
    runs = (run.strip(_PUNCTUATION) for run in re.findall(rb"[\x80-\xff]{4,}", data))
    guess = _WESTERN
    if any(len(run) > 2 for run in runs) or "\ufffd" in data.decode(_WESTERN, "replace"):
        telling = b"\n".join(line for line in data.splitlines() if not line.isascii())
        guess = codecs.lookup(chardet.detect(telling)["encoding"] or "utf-8").name
    if guess == _WESTERN:
        data = _BY_CHANCE.sub(b"\xff", data)
    # Western text all but never forms any other UTF-8 sequence, and other text forms few.
    loose = data.decode("utf-8", "replace")
    broken = loose.count("\ufffd")
    whole = len(re.findall(r"[^\x00-\x7f\ufffd]", loose))
    return "utf-8" if whole >= broken or (whole and guess == _WESTERN) else guess


def _known(data: bytes, given: str | None) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if given:
        return given
    try:
        return None if "\0" in data.decode("utf-8").rstrip("\0") else "utf-8"
    except UnicodeDecodeError:
        return None


def _tidy(text: str) -> str:
    """Without the marks of joined files, or the padding that a crash or DOS leaves at the end."""
    return re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\0\x1a"))


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text, with \\n for line ends. An encoding that had to be guessed gets a warning."""
    data = path.read_bytes()
    known = _known(data, encoding)
    encoding = known or _guess(data)
    text = _tidy(data.decode(encoding, "replace"))
    if re.search(r"[\x00-\x08\x0e-\x1a]|\x1b\$", text):  # the last begins ISO-2022 text
        raise ValueError(f"{path} is not a text file; save it as UTF-8, or give --encoding")
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _tidy(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise ValueError(
            f"line {line} of {path} has the byte {data[error.start]:#04x}, which is not "
            f"{encoding} there; mend that line, or give --encoding"
        ) from None
    if not known and (odd := re.search(r".{0,30}[^\x00-\x7f].{0,30}", text)):
        line = text.count("\n", 0, odd.start()) + 1
        warnings.warn(
            f"{path} is not UTF-8, so its encoding was guessed as {encoding}, and line {line} "
            f"reads {odd[0]!r}; if that is wrong, give --encoding (gbk, cp1250, mac_roman, ...)",
            stacklevel=2,
        )
    return text
