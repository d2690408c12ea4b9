"""Triton kernels and their launchers. Importing this file does not import Triton."""

import importlib
import os
import traceback

import torch

DEVICES = ("cuda",)
OPERATIONS = {
    "aggregate",
    "build_tree",
    "compact_cache",
    "distribution",
    "proximity_table",
    "sample",
    "tree_attention",
    "uniforms",
    "verify",
    # A model's layers.
    "add_norm",
    "linear_float32",
    "rotate_and_store",
    "swiglu",
    # Shared noise.
    "noisy_top_k",
    "verify_with_noise",
    # Recall.
    "grow_tree",
    "remember",
    # A decoder's bookkeeping.
    "commit",
    "couple",
    "gather_inputs",
    "likeliest",
    "place_nodes",
}
_BUILDS_EVERY_KERNEL = (3, 4)  # and later releases


def _version() -> str:
    return importlib.import_module("triton").__version__


def _release() -> tuple[int, ...]:
    return tuple(int(part) for part in _version().split(".")[:2])


def builds_all_kernels() -> bool:
    """Whether a kernel that does not build is a bug. Older releases lack parts of the language."""
    return _release() >= _BUILDS_EVERY_KERNEL


def why_not(device: torch.device) -> str | None:
    try:
        release = _release()
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run `pip install triton`"
    if release < (3, 0):
        return f"Triton {_version()} is older than 3.0, which comes with torch 2.4"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return (
            f"the tensors are on {device}; move them to a CUDA GPU, or set TRITON_INTERPRET=1 "
            "before Python starts to run CPU tensors in Triton's interpreter"
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than sm_80"
    return None


def build_failure(operation: str, error: Exception) -> str | None:
    """Describes an error that Triton raised, or that importing a kernel did. None for any other.

    Triton's compiler, ptxas and the C compiler fail with many classes, so the traceback decides.
    """
    if not any(
        frame.f_globals.get("__name__", "").startswith("triton.")
        or frame.f_code.co_name == "<module>"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ):
        return None
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__  # one CompilationError wraps another for each nested call
    cause = (str(error).strip().splitlines() or [""])[-1]
    reason = f"Triton {_version()} cannot build {operation} ({type(error).__name__}: {cause})"
    if builds_all_kernels():
        return reason
    return f"{reason}; Triton {'.'.join(map(str, _BUILDS_EVERY_KERNEL))} and later can"
