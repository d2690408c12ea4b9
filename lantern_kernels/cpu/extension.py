"""Loads the compiled operations for the widest instruction set that this CPU has."""

import importlib
import importlib.util
import os
from collections.abc import Callable

import torch

_REINSTALL = "reinstall with `pip install --no-cache-dir --force-reinstall --no-deps`"


class _Native:
    """The loaded operations, as attributes.

    Each takes tensors, numbers and None by keyword. A NamedTuple passes its fields by their names.
    If the first argument is a list of NamedTuples, the operation runs once with each.
    """

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not vars(self) and not name.startswith("_"):
            use(instruction_set())
        if name not in vars(self):
            raise AttributeError(
                f"the CPU extension has no {name}: it is out of date; {_REINSTALL}"
            )
        return vars(self)[name]


native = _Native()


def libraries() -> dict[str, str]:
    """The path for each instruction set that was built and that this CPU has, widest first."""
    names = importlib.import_module(f"{__package__}._bindings").instruction_sets()
    specs = {name: importlib.util.find_spec(f"{__package__}._{name}") for name in names}
    return {name: spec.origin for name, spec in specs.items() if spec and spec.origin}


def instruction_set() -> str:
    """The widest, unless LANTERN_CPU_SET names another."""
    usable = list(libraries())
    if not usable:
        raise ImportError("it has no library for this CPU")
    name = os.environ.get("LANTERN_CPU_SET") or usable[0]
    if name not in usable:
        raise ValueError(f"LANTERN_CPU_SET is {name!r}, but this machine can run only {usable}")
    return name


def use(library: str) -> None:
    """Sends every later call to `library`: an instruction set, or the path of a build."""
    path = libraries().get(library, library)
    vars(native).update(importlib.import_module(f"{__package__}._bindings").load(path))


def why_not(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"the tensors are on {device}; move them to the CPU"
    try:
        if not vars(native):
            use(instruction_set())
    except ImportError as error:
        return (
            f"the CPU extension was not built or does not load ({error}); it needs g++ or clang++ "
            f"and Python's headers, so install those and {_REINSTALL}"
        )
    return None
