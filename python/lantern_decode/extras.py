"""Optional libraries, and features that need a newer release of one than the package asks for.

The decoder itself is such a feature, so importing this module checks torch's release.
"""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .errors import BadValue, MissingLibrary
from .io.hub import one_line


def _release(version: str) -> list[int]:
    """[2, 4, 0] for "2.4.0a0+git1"."""
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]


def _check_release(library: Any, since: str, what: str) -> None:
    if _release(library.__version__) < _release(since):
        name = library.__name__
        raise MissingLibrary(
            f"{what} needs {name} {since} or newer, and this is {library.__version__}; "
            f"run pip install '{name}>={since}'"
        )


_check_release(torch, "2.4", "lantern_decode, unlike lantern_kernels,")


def need(module: str, extra: str, since: str | None = None, what: str = "this") -> Any:
    """Imports `module`, or says that `what` needs it: from `extra`, in release `since` or later."""
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        remedy = f"pip install 'lantern-kernels[{extra}]'"
        raise MissingLibrary(f"{what} needs {module} ({error}); run {remedy}") from error
    if since is not None:
        _check_release(importlib.import_module(module.partition(".")[0]), since, what)
    return imported


@contextmanager
def pretrained(what: str, since: str | None = None) -> Iterator[Any]:
    """Yields transformers, silenced, and turns a failure to load `what` into one line."""
    transformers = need("transformers", "transformers", since, what)
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except MissingLibrary:
        raise
    except Exception as error:  # its loaders raise many kinds
        raise BadValue(f"cannot load {what}: {one_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
