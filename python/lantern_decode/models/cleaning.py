"""LlamaGen's models saw only captions cleaned in this way, so prompts must be too."""

import html
import io
import re
from collections.abc import Iterable
from urllib.parse import unquote_plus

from ..extras import need

Edits = Iterable[tuple[str, str]]  # a pattern and its replacement; the order matters

_DOMAIN = r"[a-zA-Z0-9.-]+\.(?:com?|ru|net|org|edu|gov|it)[\w/-]*\b/?(?!@)"
_FILE_TYPE = "(?:png|jpe?g|bmp|webp|eps|pdf|apk|mp4)"
_DASHES = (
    "-\u058a\u05be\u1400\u1806\u2010-\u2015\u2e17\u2e1a\u2e3a\u2e3b\u2e40\u301c\u3030\u30a0"
    "\ufe31\ufe32\ufe58\ufe63\uff0d"
)
_SYMBOLS = re.escape("#®•©™&@·º½¾¿¡§~()[]{}|\\/*")
_LETTERS = "[a-zA-Z]+"

_LINKS: Edits = [
    (rf"\b(?:{scheme}:(?:/{{1,3}}|[a-zA-Z0-9%])|{_DOMAIN})", "") for scheme in ("https?", "www")
]
_WEB_LITTER: Edits = [
    (r"@\w+", ""),  # handles
    ("[\u31c0-\u9fff]", ""),  # Chinese characters, and the blocks before them
    (f"[{_DASHES}]+", "-"),
    ("[`´¨«»“”]", '"'),
    ("[\u2018\u2019]", "'"),
    ("&quot;?", ""),
    ("&amp", ""),
    (r"\d{1,3}(?:\.\d{1,3}){3}", " "),  # IP addresses
    (r"\d:\d{2}\s+$", ""),
    (re.escape(r"\n"), " "),
    *((number, "") for number in (r"#\d{1,3}\b", r"#\d{5,}\b", r"\b\d{6,}\b")),
    (rf"\S+\.{_FILE_TYPE}", ""),
    ("[\"']{2,}", '"'),
    (r"\.\.+", " "),
    (f"[{_SYMBOLS}]+", " "),
    (r"\s+\.\s+", " "),
]
_SHOP_LITTER: Edits = [
    (r"\b[a-zA-Z]{1,3}\d{3,15}\b", ""),  # three kinds of product code
    (rf"\b{_LETTERS}\d+{_LETTERS}\b", ""),
    (rf"\b\d+{_LETTERS}\d+\b", ""),
    (r"(?:worldwide\s+)?(?:free\s+)?shipping", ""),
    (r"(?:free\s)?download(?:\sfree)?", ""),
    (r"\bclick\s(?:on|for)\s\w+", ""),
    (rf"\b{_FILE_TYPE}(?:\simages?)?", ""),
    (r"\bpage\s+\d+\b", ""),
    (rf"\b\d*(?:{_LETTERS}\d+){{2}}[a-zA-Z\d]*\b", " "),  # hashes
    (r"\b\d+\.?\d*[x\u0445×]\d+\.?\d*\b", ""),  # sizes
]
_PUNCTUATION: Edits = [
    (r"\b\s+:\s+", ": "),
    (r"\D[,./]\b", r"\g<0> "),
    (r"\s+", " "),
    (r"""(?s)^["'](.+)["']$""", r"\1"),
    ("^[-_,:;']", ""),
    ("[-_,:+']$", ""),
    (r"^\.\S+$", ""),
]


def _apply(text: str, edits: Edits) -> str:
    for pattern, replacement in edits:
        text = re.sub(pattern, replacement, text)
    return text


def _without_markup(text: str) -> str:
    # As a file, or it warns of text that looks like a file's name.
    return need("bs4", "transformers").BeautifulSoup(io.StringIO(text), "html.parser").get_text()


def _clean_once(text: str) -> str:
    text = unquote_plus(text).strip().lower().replace("<person>", "person")
    text = _apply(_without_markup(_apply(text, _LINKS)), _WEB_LITTER)
    if text.count("-") + text.count("_") > 3:  # words joined as in a link
        text = re.sub("[-_]", " ", text)
    text = need("ftfy", "transformers").fix_text(text)
    text = html.unescape(html.unescape(text)).strip()
    return _apply(_apply(text, _SHOP_LITTER), _PUNCTUATION).strip()


def clean_caption(caption: str) -> str:
    return _clean_once(_clean_once(caption))  # twice, as in training
