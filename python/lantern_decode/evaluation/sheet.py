"""Contact sheets: the same prompts in every row, so that methods can be compared by eye."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..io import images
from ..io.prompts import spread
from ..models.base import ImageModel
from . import quality, report
from .rows import Row

COLUMNS = 8  # of a sweep's sheet

_GAP = 4  # this and the next three are in pixels
_NAME_WIDTH = 190
_FONT_SIZE = 13
_LINE_HEIGHT = 16


def _wrap(text: str, font: Any, width: int, most: int) -> list[str]:
    """At most `most` lines of `width` pixels, broken between words where there are any."""
    lines = []
    for rest in text[:500].splitlines():
        while rest:
            end = len(rest)
            while end > 1 and font.getlength(rest[:end]) > width:
                space = rest.rfind(" ", 0, end)
                end = space if space > 0 else end - 1
            lines.append(rest[:end])
            rest = rest[end:].lstrip()
    return lines if len(lines) <= most else [*lines[: most - 1], lines[most - 1][:-3] + "..."]


def contact_sheet(
    columns: Sequence[str], rows: Mapping[str, Sequence[Image.Image]], width: int = 64
) -> Image.Image:
    """Each row's pictures beside its name, `width` pixels wide, under the columns' headings."""
    first = next(iter(rows.values()))[0]
    height = max(1, round(width * first.height / first.width))
    font = ImageFont.load_default(_FONT_SIZE)
    headings = [_wrap(name, font, width, 4) for name in columns]
    names = [_wrap(name, font, _NAME_WIDTH - 4 * _GAP, 6) for name in rows]
    top = _LINE_HEIGHT * max(map(len, headings)) + 2 * _GAP
    across = width + _GAP
    down = max(height, _LINE_HEIGHT * max(map(len, names))) + _GAP
    sheet = Image.new("RGB", (_NAME_WIDTH + across * len(columns), top + down * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)

    def write(lines: list[str], x: int, middle: int, anchor: str) -> None:
        for number, line in enumerate(lines):
            y = middle + _LINE_HEIGHT * (2 * number + 1 - len(lines)) // 2
            draw.text((x, y), line, "black", font, anchor)

    for column, heading in enumerate(headings):
        write(heading, _NAME_WIDTH + across * column + width // 2, top // 2, "mm")
    for row, (name, pictures) in enumerate(zip(names, rows.values(), strict=True)):
        write(name, 2 * _GAP, top + down * row + down // 2, "lm")
        for column, picture in enumerate(pictures):
            cell = picture.resize((width, height), Image.Resampling.BICUBIC)
            sheet.paste(cell, (_NAME_WIDTH + across * column, top + down * row))
    return sheet


def of_sweep(
    path: Path,
    model: ImageModel,
    prompts: Sequence[int | str],
    rows: Sequence[Row],
    tokens: Sequence[Tensor | None],
) -> None:
    """Saves the same few images of each row. Its `tokens` are [count,length], or None if lost."""
    first_of: dict[int | str, int] = {}
    for index, prompt in enumerate(prompts):
        first_of.setdefault(prompt, index)
    pool = list(first_of.values()) if len(first_of) >= COLUMNS else range(len(prompts))[:COLUMNS]
    chosen = spread(pool, min(COLUMNS, len(pool)))
    width = min(192, max(96, model.image_size()[1]))
    pictures = {}
    for name, drawn in zip(report.numbered_names(rows), tokens, strict=True):
        if drawn is not None:
            pictures[name] = list(quality.pictures_of(model, drawn[chosen]))
            for picture in pictures[name]:
                picture.thumbnail((width, picture.height))  # a sweep may have hundreds of rows
    headings = [f"class {prompts[i]}" if model.labels else str(prompts[i]) for i in chosen]
    if pictures:
        images.save(contact_sheet(headings, pictures, width), path)
