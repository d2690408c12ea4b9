"""Which back ends can serve a device, and the choice among them."""

import functools
import importlib
import warnings

import torch

from .cuda import extension

NAMES = ("cuda", "triton", "reference")  # fastest first


def _why_not_triton(device: torch.device) -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run `pip install triton`"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return (
            f"the tensors are on {device}; move them to a CUDA GPU, or set TRITON_INTERPRET=1 "
            "before Python starts to run CPU tensors in Triton's interpreter"
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than sm_80"
    return None


def why_not(backend: str, device: torch.device) -> str | None:
    """The reason that `backend` cannot serve `device`, with its remedy; None if it can."""
    if backend == "cuda":
        return extension.why_not(device)
    return _why_not_triton(device) if backend == "triton" else None


@functools.cache
def choose(operation: str, fused: tuple[str, ...], backend: str, device: torch.device) -> str:
    """Resolves `backend` for an operation that has the `fused` back ends and a reference."""
    if backend == "auto":
        for name in fused if device.type == "cuda" else ():
            reason = why_not(name, device)
            if reason is None:
                return name
            message = f"{operation} falls back from the {name} back end: {reason}"
            warnings.warn(message, stacklevel=2)
        return "reference"
    if backend not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {backend!r}")
    if backend != "reference" and backend not in fused:
        raise RuntimeError(
            f"{operation} has no {backend} back end; pass backend='auto' or {fused[0]!r}"
        )
    reason = why_not(backend, device)
    if reason is not None:
        raise RuntimeError(f"the {backend} back end cannot run {operation}: {reason}")
    return backend


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Kernels size their grids by this. Interpreted on a CPU, they run an H100's schedules."""
    if device.type != "cuda":
        return 132
    return torch.cuda.get_device_properties(device).multi_processor_count


def block_per_node(batch: int, nodes: int, device: torch.device) -> bool:
    """Whether `verify` should judge all nodes at once, or only those on each request's path."""
    return nodes > 1 and 2 * batch * nodes <= 3 * multiprocessors(device)
