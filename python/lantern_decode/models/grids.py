"""An image's size in codes: one number for a square, else (rows, columns)."""

import operator
from typing import Any

from ..errors import BadValue

Grid = int | tuple[int, int]
MAX_SIDE = 256  # the largest published grid is 90 a side


def grid_size(grid: Grid) -> tuple[int, int]:
    return (grid, grid) if isinstance(grid, int) else grid


def check_grid(grid: Any) -> Grid:
    """`grid` in its one form. It may be a list, as JSON stores it."""
    sides = grid if isinstance(grid, (tuple, list)) else (grid, grid)
    try:
        rows, columns = map(operator.index, sides)
    except (TypeError, ValueError):
        rows = columns = 0
    if min(rows, columns) < 1 or any(isinstance(side, bool) for side in sides):
        raise BadValue(f"grid must be a positive integer or (rows, columns), not {grid!r}")
    if max(rows, columns) > MAX_SIDE:
        raise BadValue(f"--grid counts tokens, not pixels, and its limit is {MAX_SIDE} a side")
    return rows if rows == columns else (rows, columns)


def square(grid: Grid, family: str) -> int:
    """The side of a grid, for a family that was trained on no other shape."""
    if not isinstance(grid, int):
        raise BadValue(
            f"{family} draws only square images, so --grid cannot be {grid[0]}x{grid[1]}; "
            "Lumina-mGPT and Emu3 draw oblong ones"
        )
    return grid
