"""A static tree's paths, from text or from a file."""

import ast
import re
from pathlib import Path
from typing import Any

import lantern_kernels as lk

from ..errors import BadValue
from ..io.text import read_text
from . import limits

_INLINE = re.compile(r"\s*(\w+\s*=\s*)?[\[(]")


def _parse(given: str) -> Any:
    inline = _INLINE.match(given) and not given.endswith((".py", ".json", ".txt"))
    if not inline and not Path(given).is_file():
        raise BadValue("it is neither a list of paths nor a file")
    if (len(given) if inline else Path(given).stat().st_size) > limits.TREE_BYTES:
        raise BadValue(f"it is past the limit of {limits.TREE_BYTES // 1024} KiB")
    module = ast.parse((given if inline else read_text(Path(given))).strip())
    if len(module.body) != 1 or not isinstance(module.body[0], (ast.Expr, ast.Assign)):
        raise BadValue("it must be one list of paths, such as [[0],[1],[0,0]]")
    paths = ast.literal_eval(module.body[0].value)
    if not lk.Tree.from_choices(paths).max_depth:
        raise BadValue("it must hold at least one draft")
    return paths


def read_tree(given: str) -> Any:
    """JSON, or Python as Medusa and EAGLE write it: `name = [(0,), (0, 0)]`. No code is run."""
    shown = given if len(given) <= 80 else f"{given[:40]}..."
    try:
        return _parse(given)
    except (ValueError, TypeError, SyntaxError) as error:
        raise BadValue(f"--tree {shown}: {error}") from None
    except (RecursionError, MemoryError):  # the parser's own stack is full
        raise BadValue(f"--tree {shown}: it is nested too deeply") from None
