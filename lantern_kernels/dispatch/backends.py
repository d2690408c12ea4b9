"""The choice among back ends.

Each fused back end is a subpackage that declares DEVICES, the device types on which `auto` tries
it; OPERATIONS, the names of its functions; and `why_not(device)`. The reference serves everything.
"""

import functools
import warnings

import torch

from .. import cpu, cuda, triton

FUSED = {"cuda": cuda, "triton": triton, "cpu": cpu}  # fastest first
NAMES = (*FUSED, "reference")

_banned: dict[tuple[str, torch.device], str] = {}


def why_not(backend: str, device: torch.device) -> str | None:
    """The reason that `backend` cannot serve `device`, with its remedy; None if it can."""
    if backend == "reference":
        return None
    return _banned.get((backend, device)) or FUSED[backend].why_not(device)


def ban(backend: str, device: torch.device, reason: str) -> None:
    """Stops using a back end that gave a wrong result on `device`, for the rest of the process."""
    _banned[backend, device] = reason
    choose.cache_clear()


def serving(operation: str) -> list[str]:
    """The fused back ends that have `operation`, fastest first."""
    return [name for name, declared in FUSED.items() if operation in declared.OPERATIONS]


@functools.cache
def choose(operation: str, backend: str, device: torch.device) -> str:
    if backend == "auto":
        for name in serving(operation):
            if device.type in FUSED[name].DEVICES:
                reason = why_not(name, device)
                if reason is None:
                    return name
                # The text names no operation, so that Python shows it once.
                warnings.warn(f"falling back from the {name} back end: {reason}", stacklevel=1)
        return "reference"
    if backend not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {backend!r}")
    if backend != "reference" and backend not in serving(operation):
        others = " or ".join(map(repr, ["auto", *serving(operation)]))
        raise RuntimeError(f"{operation} has no {backend} back end; pass backend={others}")
    reason = why_not(backend, device)
    if reason is not None:
        raise RuntimeError(f"the {backend} back end cannot run {operation}: {reason}")
    return backend
