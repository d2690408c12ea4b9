"""Registers operations for torch.compile, and keeps the dispatcher off the eager path."""

import functools
import importlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import triton
from ..core.mode import may_read
from ..core.versions import TORCH, is_autocast_enabled, is_compiling
from . import backends, schema

_LIBRARY = torch.library.Library("lantern_kernels", "DEF")


def _traced(first: Tensor) -> bool:
    """Under make_fx, jit.trace or torch.func, none of which can see into a kernel."""
    if torch._C._are_functorch_transforms_active():
        return True
    watched = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()  # the quick test
    return bool(watched) and first.is_cpu and not may_read(first)


def _fall_back(
    operation: str, asked: str, chosen: str, device: torch.device, error: Exception
) -> str:
    """The back end to try after `chosen` raised `error`. Raises if the call must fail."""
    if chosen == "reference":
        raise error
    unbuilt = triton.build_failure(operation, error) if chosen == "triton" else None
    if unbuilt is None and not isinstance(error, NotImplementedError):
        raise error
    if unbuilt is not None:
        if asked != "auto":
            raise backends.CannotBuild(unbuilt) from error
        backends.ban(chosen, device, unbuilt, operation)  # or each call would compile again
        return backends.choose(operation, "auto", device)  # which warns
    if asked != "auto":
        message = f"the {chosen} back end cannot run {operation}: {error}"
        raise NotImplementedError(message) from error
    return backends.next_after(operation, chosen, device)


def define(
    reference: Callable[..., Any], fake: Callable[..., Any], mutates: Collection[str] = ()
) -> Callable[..., Any]:
    """Returns the operation: it takes `reference`'s arguments, then the name of a back end.

    The first argument is a tensor, or a NamedTuple that starts with one. A fused back end has a
    module and a function named as `reference`'s are. `fake` makes outputs with no values.
    """
    name = reference.__name__
    module = reference.__module__.rpartition(".")[2]
    arguments = schema.arguments_of(reference)
    grouped = bool(arguments[0].fields)

    def plain(*args: Any) -> Any:
        # No kernel has a gradient or follows autocast, and the back ends must agree.
        device = (args[0][0] if grouped else args[0]).device.type
        with torch.no_grad():
            if not (device in ("cpu", "cuda") and is_autocast_enabled(device)):
                return reference(*args)
            with torch.autocast(device, enabled=False):
                return reference(*args)

    @functools.cache
    def kernel(backend: str) -> Callable[..., Any]:
        if backend == "reference":
            return plain
        return getattr(importlib.import_module(f"lantern_kernels.{backend}.{module}"), name)

    def run(args: Sequence[Any], backend: str, device: torch.device) -> Any:
        chosen = backends.choose(name, backend, device)
        while True:
            try:
                return kernel(chosen)(*args)
            except Exception as error:
                chosen = _fall_back(name, backend, chosen, device, error)

    def call(*args: Any) -> Any:
        first = args[0][0] if grouped else args[0]
        backend = args[-1]
        if not is_compiling():
            if backend == "auto" and _traced(first):
                return plain(*args[:-1])
            return run(args[:-1], backend, first.device)
        if first.device.type not in ("cpu", "cuda") and backend in ("auto", "reference"):
            # Gaudi's compiler must see the reference's own operations to put them in its graph.
            return plain(*args[:-1])
        return registered(*schema.flatten(arguments, args[:-1]), backend)

    def run_flat(*flat: Any) -> Any:
        args = schema.unflatten(arguments, iter(flat))
        first = args[0][0] if grouped else args[0]
        return run(args, flat[-1], first.device)

    def fake_flat(*flat: Any) -> Any:
        return fake(*schema.unflatten(arguments, iter(flat)))

    _LIBRARY.define(schema.text(reference, arguments, mutates))
    _LIBRARY.impl(name, run_flat, "CompositeExplicitAutograd")
    # Fake tensors use this too. `register_fake` would read source files, at each import.
    _LIBRARY.impl(name, fake_flat, "Meta")
    if TORCH >= (2, 1):
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    registered = getattr(torch.ops.lantern_kernels, name).default
    return call
