"""Between image files and pixels [3,H,W] in [-1, 1]."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from . import files

SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}


def to_image(pixels: Tensor) -> Image.Image:
    if not pixels.isfinite().all():  # they would be saved as black
        raise ValueError("the pixel decoder gave NaN or infinity; check its weights and its dtype")
    levels = ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte()
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())


def to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def save(image: Image.Image, path: Path) -> None:
    with files.replacing(path) as partial:
        image.save(partial, "PNG")


def find(folder: Path) -> list[Path]:
    """The images under `folder`, in a fixed order and without hidden files."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    found = [
        path
        for root, _, names in os.walk(folder, followlinks=True)
        for path in (Path(root, name) for name in names)
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise ValueError(f"{folder} holds no images")
    return sorted(found)


def square(image: Image.Image, side: int) -> Image.Image:
    """The central square in RGB, turned upright."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC)


def read(path: Path, side: int) -> Image.Image | None:
    """Its `square`. A file that cannot be read is named, and gives None."""
    try:
        with Image.open(path) as file:
            return square(file, side)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        tqdm.write(f"skipped {path}: {error}", file=sys.stderr)
        return None
