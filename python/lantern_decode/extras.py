"""Optional dependencies."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .io.hub import one_line


def need(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"pip install 'lantern-kernels[{extra}]'"
        raise ImportError(f"this needs {module} ({error}); run {remedy}") from error


@contextmanager
def pretrained(what: str) -> Iterator[Any]:
    """Yields transformers, silenced, and turns a failure to load `what` into one line."""
    transformers = need("transformers", "transformers")
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # its loaders raise many kinds
        raise ValueError(f"cannot load {what}: {one_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
