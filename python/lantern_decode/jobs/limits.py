"""The largest values that a job takes. Each is far above real use, and is checked first."""

from ..errors import BadType, BadValue

IMAGES = 1_000_000  # in a run, or in a drafter's training samples
IMAGES_A_ROW = 100_000  # of a sweep, which holds a row's tokens and features in memory
ROWS = 1_000  # of a sweep
COMBINATIONS = 10_000  # of the values that a sweep is given
BATCH_SIZE = 4_096
PIXELS = 4_096  # along a side of a resized image
EPOCHS = 100_000
TREE_BYTES = 256 * 1024  # the deepest tree that verify takes is about 100 KB of text
SEED = 2**62  # either side of 0, so that adding an image's number stays within 64 bits


def check(flag: str, value: int | None, most: int, least: int = 1) -> None:
    """None passes: it stands for a default."""
    if value is None:
        return
    if type(value) is not int:
        raise BadType(f"{flag} must be a Python integer, not {value!r}")
    if not least <= value <= most:
        raise BadValue(f"{flag} must be from {least:,} to the limit of {most:,}, not {value:,}")
