"""A labelled grid of images."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

_CELL, _GAP, _LEFT, _TOP = 64, 4, 170, 26


def contact_sheet(columns: Sequence[str], rows: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    pitch, font = _CELL + _GAP, ImageFont.load_default(14)
    sheet = Image.new("RGB", (_LEFT + pitch * len(columns), _TOP + pitch * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, name in enumerate(columns):
        indent = (_CELL - draw.textlength(name, font)) / 2
        draw.text((_LEFT + pitch * column + indent, 5), name, "black", font)
    for row, (name, pictures) in enumerate(rows.items()):
        draw.multiline_text((8, _TOP + pitch * row + 14), name, "black", font)
        for column, picture in enumerate(pictures):
            cell = picture.resize((_CELL, _CELL), Image.Resampling.BICUBIC)
            sheet.paste(cell, (_LEFT + pitch * column, _TOP + pitch * row))
    return sheet
