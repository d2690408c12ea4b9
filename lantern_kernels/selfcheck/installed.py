"""Finds the installed package when a checkout's unbuilt copy hides it."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def hidden_by_checkout() -> bool:
    """Whether this copy is imported only for being in the current folder, and was never built."""
    package, here = Path(__file__).resolve().parents[1], Path.cwd().resolve()
    if sys.flags.safe_path or package.parent != here or any(package.rglob("*.so")):
        return False
    other = PathFinder.find_spec(package.name, [x for x in sys.path if Path(x).resolve() != here])
    return other is not None and other.origin is not None


def rerun_outside_checkout() -> None:
    """Replaces this process with the same command under -P, which leaves the current folder out."""
    if hidden_by_checkout():
        os.execv(sys.executable, [sys.executable, "-P", *sys.orig_argv[1:]])
