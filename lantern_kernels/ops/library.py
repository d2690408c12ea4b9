"""Registers operations for torch.compile, and keeps the dispatcher off the eager path."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from .. import backends

_LIBRARY = torch.library.Library("lantern_kernels", "DEF")


def define(
    schema: str, reference: Callable[..., Any], fake: Callable[..., Any], fused: tuple[str, ...]
) -> Callable[..., Any]:
    """Registers `schema`, whose first argument is a tensor and whose last is `str backend`.

    Each of the `fused` back ends has a module and a function named as `reference`'s are. They and
    `fake` take the schema's arguments without `backend`.
    """
    name = schema.partition("(")[0]
    module = reference.__module__.rpartition(".")[2]

    @functools.cache
    def kernel(backend: str) -> Callable[..., Any]:
        found = importlib.import_module(f"lantern_kernels.{backend}.{module}")
        return getattr(found, reference.__name__)

    def run(*args: Any) -> Any:
        backend = backends.choose(name, fused, args[-1], args[0].device)
        if backend != "reference":
            return kernel(backend)(*args[:-1])
        with torch.no_grad():  # no kernel has a gradient, and the back ends must agree
            return reference(*args[:-1])

    _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(
        f"lantern_kernels::{name}", lambda *args: fake(*args[:-1]), lib=_LIBRARY
    )
    registered = getattr(torch.ops.lantern_kernels, name).default

    def call(*args: Any) -> Any:
        if not torch.compiler.is_compiling():
            return run(*args)
        if args[0].device.type not in ("cpu", "cuda") and args[-1] in ("auto", "reference"):
            # Gaudi's compiler must see the reference's own operations to put them in its graph.
            with torch.no_grad():
                return reference(*args[:-1])
        return registered(*args)

    return call
