"""Runs a decoding step as one graph, in whichever way the device offers."""

import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

T = TypeVar("T")


def capture(step: Callable[[], T], device: torch.device | str) -> Callable[[], T]:
    """Returns a function whose every call does the work of exactly one call of `step`.

    `step` takes no arguments. It reads and updates, in place, tensors that it holds; it must not
    read their values on the host, and its Python runs only until the graph exists. It may return
    tensors and `Verdict`s, in tuples, lists and dicts: later calls do not overwrite them.

    On CUDA the first call is eager, so that kernels compile, and the second records a CUDA graph.
    On Gaudi it is an HPU graph under PT_HPU_LAZY_MODE=1, and `hpu_backend` otherwise. On any
    other device `step` runs as it is.
    """
    if not callable(step):
        raise TypeError(f"step must be callable, not {type(step).__name__}")
    device = torch.device(device)
    step = _without_gradients(step)
    if device.type == "cuda":
        return _cuda_graph(step, device)
    if device.type != "hpu":
        return lambda: _copy(step())
    hpu = importlib.import_module("habana_frameworks.torch.hpu")
    if os.environ.get("PT_HPU_LAZY_MODE") == "1":
        return _hpu_graph(step, hpu)
    compiled = torch.compile(step, backend="hpu_backend", dynamic=False)
    return lambda: _copy(compiled())


def _without_gradients(step: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        with torch.no_grad():
            return step()

    return run


def _copy(result: T) -> T:
    return _pytree.tree_map_only(Tensor, Tensor.clone, result)


def _cuda_graph(step: Callable[[], T], device: torch.device) -> Callable[[], T]:
    warm = False
    recorded: tuple[torch.cuda.CUDAGraph, T] | None = None
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())

    def run() -> T:
        nonlocal warm, recorded
        with torch.cuda.device(device):
            if not warm:
                result, warm = _copy(step()), True
                return result
            if recorded is None:
                graph = torch.cuda.CUDAGraph()
                # The default capture stream belongs to whichever device captured first. Other
                # threads, such as NCCL's watchdog, must stay free to call CUDA.
                stream = torch.cuda.Stream(device)
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    result = step()
                recorded = graph, result
            recorded[0].replay()
            return _copy(recorded[1])

    return run


def _hpu_graph(step: Callable[[], T], hpu: Any) -> Callable[[], T]:
    structure: list[_pytree.TreeSpec] = []

    def flat() -> list[Any]:
        # Habana's wrapper finds tensors in lists, but not in objects such as a Verdict.
        leaves, spec = _pytree.tree_flatten(step())
        structure[:] = [spec]
        return leaves

    graph = hpu.wrap_in_hpu_graph_func(flat)
    return lambda: _copy(_pytree.tree_unflatten(graph(), structure[0]))
