"""Building a module with no weights, and then giving it a checkpoint's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..io.checkpoints import check_shapes


class _SkipInitialization(TorchFunctionMode):
    """Random numbers on the meta device import torch._dynamo, which takes longer than loading."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def weightless() -> Iterator[None]:
    """Modules built inside are on the meta device: they have shapes and no memory."""
    with torch.device("meta"), _SkipInitialization():
        yield


def assign(
    module: nn.Module, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> None:
    """Gives a weightless module exactly these parameters, frozen."""
    check_shapes(weights, module.state_dict())
    for key, value in weights.items():
        path, _, name = key.rpartition(".")
        # A copy, so that nothing stays mapped to a file that may change.
        placed = nn.Parameter(value.detach().to(device, dtype, copy=True), requires_grad=False)
        module.get_submodule(path).register_parameter(name, placed)
    module.eval()
