"""The real images that a sweep's rows are compared with: a folder, or an npz of them."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from ..errors import BadValue
from ..io import images

MAX_SIDE = 8192  # of an array's images

_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


@contextmanager
def _array(path: Path) -> Iterator[tuple[IO[bytes], tuple[int, ...]]]:
    """The bytes of the npz's images, and their shape. `np.load` would hold them all at once."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if "arr_0.npy" not in names and len(names) != 1:
                found = ", ".join(name.removesuffix(".npy") for name in names[:10])
                raise BadValue(f"it holds {found}, and no arr_0 of images")
            member = archive.getinfo("arr_0.npy" if "arr_0.npy" in names else names[0])
            with archive.open(member) as file:
                shape, by_columns, dtype = _HEADERS[np.lib.format.read_magic(file)](file)
                if dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or by_columns:
                    found = f"{dtype} {list(shape)}{' in Fortran order' * by_columns}"
                    raise BadValue(f"its array must be uint8 [N,height,width,3], not {found}")
                if not 0 < min(shape[1:3]) <= max(shape[1:3]) <= MAX_SIDE:
                    raise BadValue(f"its images must have 1 to {MAX_SIDE:,} pixels a side")
                if member.file_size - file.tell() != shape[0] * shape[1] * shape[2] * 3:
                    raise BadValue(f"its array is not as long as its shape, {list(shape)}")
                yield file, shape
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise BadValue(f"cannot read {path} as an npz of images: {error}") from None


class Reference:
    """It is checked at once, and its images are read only when they are asked for.

    Attributes:
        files: those whose contents identify it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            self.files = images.find(path)
            count = len(self.files)
        elif path.is_file():
            self.files = [path]
            with _array(path) as (_, shape):
                count = shape[0]
        else:
            raise BadValue(f"{path} is not a folder of images or an npz file")
        if count < 2:
            raise BadValue(f"{path} must hold at least 2 images")

    def pictures(self, height: int, width: int) -> Iterator[Image.Image]:
        """Each image's central part at this size, one at a time."""
        if self.path.is_dir():
            yield from filter(None, (images.read(path, height, width) for path in self.files))
            return
        with _array(self.path) as (file, (count, rows, columns, _)):
            for _ in range(count):
                picture = Image.frombytes("RGB", (columns, rows), file.read(rows * columns * 3))
                yield images.fit(picture, height, width)
