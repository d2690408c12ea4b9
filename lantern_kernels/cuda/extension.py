"""Finds the compiled module, and tells whether it can run on a device."""

import functools
import importlib
from typing import Any

import torch


@functools.cache
def module() -> Any:
    return importlib.import_module("lantern_kernels._C")


def why_not(device: torch.device) -> str | None:
    try:
        compiled = module()
    except ImportError as error:
        return (
            f"the extension was not built or does not load ({error}); "
            "put nvcc on PATH and reinstall with `pip install --no-cache-dir`"
        )
    if device.type != "cuda":
        return f"the tensors are on {device}; move them to a CUDA GPU"
    problem = compiled.probe(torch.cuda.current_device() if device.index is None else device.index)
    if problem:
        return (
            f"{problem}; it needs a GPU from sm_80 up and a driver as new as the nvcc that built "
            "it, so update the driver or reinstall with an older nvcc"
        )
    return None


def place(tensor: torch.Tensor) -> tuple[int, int]:
    """The device index and the current stream that a launch on `tensor` must use."""
    index = tensor.get_device()
    # torch.cuda.current_stream builds a Python object, which costs more than the launch.
    return index, torch._C._cuda_getCurrentRawStream(index)
