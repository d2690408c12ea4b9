"""Between image files and pixels [3,H,W] in [-1, 1]."""

import warnings
from collections import deque
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import BadValue
from . import files

# A file with one of these is meant as an image even if it is broken. Others go by their contents.
SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
# Pillow recognises these, but has no decoder for them or, for EPS, runs the file in Ghostscript.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_BITS_PER_SAMPLE = 258  # TIFF's tag
_UNREADABLE = (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError)


def to_image(pixels: Tensor) -> Image.Image:
    if not pixels.isfinite().all():  # they would be saved as black
        raise BadValue("the pixel decoder gave NaN or infinity; check its weights and its dtype")
    levels = ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte()
    return Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())


def to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def save(image: Image.Image, path: Path) -> None:
    with files.replacing(path) as partial:
        image.save(partial, "PNG")


def _open(path: Path) -> Image.Image:
    Image.init()
    return Image.open(path, formats=[name for name in Image.ID if name not in _NOT_PICTURES])


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        _open(path).close()
    except _UNREADABLE:
        return False
    return True


def walk(folder: Path) -> list[Path]:
    """The files under `folder` that are not hidden, in order. Links do not bring one twice."""
    found = []
    visited = set()
    waiting = deque([folder])
    while waiting:
        path = waiting.popleft()
        if path.is_file():
            # A link to a file that is here under its own name adds nothing, unlike one to a cache.
            if not path.is_symlink() or path.resolve().parent not in visited:
                found.append(path)
        elif not path.is_dir():
            warnings.warn(f"skipped {path}: it is a broken link, or no plain file", stacklevel=2)
        elif (real := path.resolve()) not in visited and real not in folder.resolve().parents:
            visited.add(real)
            children = sorted(child for child in path.iterdir() if child.name[0] != ".")
            waiting.extendleft(child for child in children if not child.is_symlink())
            # Links come last, so that a file keeps the folder that it is really in.
            waiting.extend(child for child in children if child.is_symlink())
    return sorted(found)


def find(folder: Path) -> list[Path]:
    """The images under `folder`, in a fixed order. A warning names files of other kinds."""
    if not folder.is_dir():
        raise BadValue(f"{folder} is not a folder")
    found = []
    others = []
    for path in walk(folder):
        if path.suffix.lower() == ".txt":  # an image's caption
            continue
        if _is_image(path):
            found.append(path)
        elif path.stem.lower() != "metadata":
            others.append(path)
    if others:
        kinds = {path.suffix.lower(): str(path.relative_to(folder)) for path in reversed(others)}
        examples = ", ".join(sorted(kinds.values())[:20])
        message = f"{len(others):,} of the files in {folder} are no images that Pillow reads"
        warnings.warn(f"{message}, and are skipped: {examples}", stacklevel=2)
    if not found:
        raise BadValue(f"{folder} holds no images")
    return found


def _white_level(image: Image.Image, values: np.ndarray) -> int:
    """The value that stands for white in an image of more than 8 bits."""
    if image.mode.startswith("I;16"):
        return 2 ** getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, [16])[0] - 1
    if image.mode == "I" and image.format in ("PPM", "PNG"):  # 16 bits, which Pillow widens
        return 65535
    if values.min() >= 0 and values.max() <= 1 and image.mode == "F":
        return 1
    if values.min() >= 0 and values.max() <= 255 and (values % 1 == 0).all():
        return 255
    raise BadValue(
        f"the image's values run from {values.min():g} to {values.max():g}, and it does not say "
        "which is white; save it with 8 or 16 bits, or as floats from 0 to 1"
    )


def _to_rgb(image: Image.Image) -> Image.Image:
    """Upright, in 8 bits, and on white where it is transparent."""
    upright = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):  # `convert` would clip these
        values = np.array(upright)
        levels = np.rint(values * (255 / _white_level(image, values))).astype(np.uint8)
        if "transparency" in image.info:
            levels[values == image.info["transparency"]] = 255
        upright = Image.fromarray(levels)
    if upright.has_transparency_data:
        white = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(white, upright.convert("RGBA"))
    return upright.convert("RGB")


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """The largest central part of these proportions, resized, in RGB."""
    return ImageOps.fit(_to_rgb(image), (width, height), Image.Resampling.BICUBIC)


def read(path: Path, height: int, width: int) -> Image.Image | None:
    """Its `fit`. A file that cannot be read is named in a warning, and gives None."""
    try:
        with _open(path) as file:
            return fit(file, height, width)
    except _UNREADABLE as error:
        warnings.warn(f"skipped {path}: {error}", stacklevel=2)
        return None


def resize_for_fid(image: Image.Image, height: int, width: int) -> Image.Image:
    """As LlamaGen resizes its samples: torch's bicubic filter, with no antialiasing."""
    return to_image(F.interpolate(to_pixels(image)[None], (height, width), mode="bicubic")[0])
