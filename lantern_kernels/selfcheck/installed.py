"""Finds the installed package when a checkout's unbuilt copy hides it."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def rerun_outside_checkout() -> None:
    """If this copy was never built, and is imported only for being in the current folder,
    replaces this process with the same command in the installed package's folder."""
    package = Path(__file__).resolve().parents[1]
    here = Path.cwd().resolve()
    if package.parent != here or any(package.rglob("*.so")):
        return
    other = PathFinder.find_spec(package.name, [x for x in sys.path if Path(x).resolve() != here])
    if other is not None and other.origin is not None:
        os.chdir(Path(other.origin).parents[1])
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
