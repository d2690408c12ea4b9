"""A progress bar of images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_FORMAT = "{l_bar}{bar}| {n:.0f}/{total:.0f} images, {remaining} left [{elapsed}]"


@contextmanager
def image_progress(
    count: int, length: int, done: int = 0, *, name: str = "", hidden: bool = False
) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each count of new tokens: one image can take minutes."""
    with tqdm(
        desc=name,
        total=count * length,
        initial=done * length,
        unit_scale=1 / length,
        bar_format=_FORMAT,
        smoothing=0.05,
        disable=hidden or done == count,
    ) as bar:
        yield bar.update
