"""The choice among back ends.

Each fused back end is a subpackage that declares:

- DEVICES, the device types on which `auto` tries it;
- OPERATIONS, the names of its functions;
- optionally LAST_RESORT, those of them that `auto` tries after every other fused back end;
- `why_not(device)`.

A function declines one call by raising NotImplementedError with the reason, before it writes
anything. The reference serves everything.
"""

import functools
import warnings

import torch

from .. import cpu, cuda, triton

FUSED = {"cuda": cuda, "triton": triton, "cpu": cpu}  # fastest first
NAMES = (*FUSED, "reference")

# The reason, by back end, device and operation. None stands for all operations.
_banned: dict[tuple[str, torch.device, str | None], str] = {}


class CannotBuild(RuntimeError):
    """The installed Triton cannot compile an operation's kernel."""


def why_not(backend: str, device: torch.device) -> str | None:
    """The reason that `backend` cannot serve `device`, with its remedy; None if it can."""
    if backend == "reference":
        return None
    return _banned.get((backend, device, None)) or FUSED[backend].why_not(device)


def ban(backend: str, device: torch.device, reason: str, operation: str | None = None) -> None:
    """Stops using one operation of a back end, or all, on `device` for the rest of the process."""
    _banned[backend, device, operation] = reason
    choose.cache_clear()
    next_after.cache_clear()


def serving(operation: str) -> list[str]:
    """The fused back ends that have `operation`, in the order that `auto` tries them."""
    names = [name for name, declared in FUSED.items() if operation in declared.OPERATIONS]
    return sorted(names, key=lambda name: operation in getattr(FUSED[name], "LAST_RESORT", ()))


def _obstacle(operation: str, backend: str, device: torch.device) -> str | None:
    return why_not(backend, device) or _banned.get((backend, device, operation))


def _first_usable(operation: str, names: list[str], device: torch.device) -> str:
    for name in names:
        if device.type in FUSED[name].DEVICES:
            reason = _obstacle(operation, name, device)
            if reason is None:
                return name
            # Python shows each text once, so only a ban of one operation names it.
            warnings.warn(f"falling back from the {name} back end: {reason}", stacklevel=1)
    return "reference"


@functools.cache
def choose(operation: str, backend: str, device: torch.device) -> str:
    """The back end to call first. Raises if a named one cannot serve."""
    if backend == "auto":
        return _first_usable(operation, serving(operation), device)
    if backend not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {backend!r}")
    if backend != "reference" and backend not in serving(operation):
        others = " or ".join(map(repr, ["auto", *serving(operation)]))
        raise RuntimeError(f"{operation} has no {backend} back end; pass backend={others}")
    reason = _obstacle(operation, backend, device)
    if reason is not None:
        raise RuntimeError(f"the {backend} back end cannot run {operation}: {reason}")
    return backend


@functools.cache
def next_after(operation: str, declined: str, device: torch.device) -> str:
    """Where `auto` takes a call that the fused back end `declined` would not run."""
    names = serving(operation)
    return _first_usable(operation, names[names.index(declined) + 1 :], device)
