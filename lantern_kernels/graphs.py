"""Runs a decoding step as one graph, in whichever way the device offers."""

import contextlib
import gc
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

T = TypeVar("T")

_RECORDING = threading.Lock()  # a recording starts with a wait for the device, which ends another


def capture(
    step: Callable[[], T], device: torch.device | str, *, share: Callable[[], Any] | None = None
) -> Callable[[], T]:
    """Returns a function whose every call does the work of exactly one call of `step`.

    `step` takes no arguments. It reads and updates, in place, tensors that it holds; it must not
    read their values on the host, and its Python runs only until the graph exists. It may return
    tensors and `Verdict`s, in tuples, lists and dicts: later calls do not overwrite them.

    On CUDA the first call is eager, so that kernels compile, and the second records a CUDA graph.
    On Gaudi it is an HPU graph under PT_HPU_LAZY_MODE=1, and `hpu_backend` otherwise. On any
    other device `step` runs as it is.

    `share` is an earlier result of `capture`. On CUDA the two graphs then use the same scratch
    memory, so they must never run at the same time.
    """
    if not callable(step):
        raise TypeError(f"step must be callable, not {type(step).__name__}")
    device = torch.device(device)
    step = _without_gradients(step)
    if device.type == "cuda":
        return _CudaGraph(step, device, share)
    if device.type != "hpu":
        return lambda: _copy(step())
    hpu = importlib.import_module("habana_frameworks.torch.hpu")
    if os.environ.get("PT_HPU_LAZY_MODE") == "1":
        return _hpu_graph(step, hpu)
    compiled = torch.compile(step, backend="hpu_backend", dynamic=False)
    return lambda: _copy(compiled())


class _Generators(TorchFunctionMode):
    """Notes the generators that a step draws from. A graph advances only those that it knows."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.Generator] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("generator") is not None:
            self.seen.add(kwargs["generator"])
        return func(*args, **(kwargs or {}))


def _without_gradients(step: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        with torch.no_grad():
            return step()

    return run


def _copy(result: T) -> T:
    return result if result is None else _pytree.tree_map_only(Tensor, Tensor.clone, result)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might free an old graph, and CUDA would then end the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _CudaGraph(Generic[T]):
    def __init__(self, step: Callable[[], T], device: torch.device, share: object) -> None:
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.step = step
        self.device = device
        self.share = share  # torch refuses a pool whose graphs have all been freed
        self.generators: set[torch.Generator] | None = None  # known after the first call
        self.recorded: tuple[torch.cuda.CUDAGraph, T] | None = None
        # torch's default capture stream belongs to whichever device captured first, and the
        # allocator reuses a pool's memory only within one stream.
        self.memory: tuple[Any, torch.cuda.Stream] = (
            share.memory
            if isinstance(share, _CudaGraph) and share.device == device
            else (torch.cuda.graph_pool_handle(), torch.cuda.Stream(device))
        )

    def __call__(self) -> T:
        with torch.cuda.device(self.device):
            if self.generators is None:
                with _Generators() as generators:
                    result = _copy(self.step())
                self.generators = generators.seen
                return result
            if self.recorded is None:
                torch.cuda.current_blas_handle()  # a new thread cannot make one while it records
                graph = torch.cuda.CUDAGraph()
                for generator in self.generators:
                    graph.register_generator_state(generator)
                # Other threads, such as NCCL's watchdog, must stay free to call CUDA.
                mode = "thread_local"
                recording = torch.cuda.graph(graph, *self.memory, capture_error_mode=mode)
                # Without the first call's mode, a torch.compile inside would start anew.
                with _RECORDING, _no_collection(), recording, _Generators():
                    result = self.step()
                self.recorded = graph, result
            self.recorded[0].replay()
            return _copy(self.recorded[1])


def _hpu_graph(step: Callable[[], T], hpu: Any) -> Callable[[], T]:
    structure: list[_pytree.TreeSpec] = []

    def flat() -> list[Any]:
        # Habana's wrapper finds tensors in lists, but not in objects such as a Verdict.
        with _Generators() as generators:
            leaves, spec = _pytree.tree_flatten(step())
        if generators.seen:
            raise ValueError("an HPU graph cannot advance a generator; pass uniforms instead")
        structure[:] = [spec]
        return leaves

    graph = hpu.wrap_in_hpu_graph_func(flat)
    return lambda: _copy(_pytree.tree_unflatten(graph(), structure[0]))
