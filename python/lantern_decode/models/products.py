"""A model's matrix products, whose weights are packed on a CPU, and the dtypes that they take."""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import lantern_kernels as lk
from lantern_kernels.nn import PackedWeight

from ..errors import BadValue

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Modules of PyTorch's own that only hold weights or other modules, or look up rows.
_HOLDERS = (nn.Embedding, nn.RMSNorm, nn.ModuleList, nn.ModuleDict)
_PIXEL_DECODERS = ("vq", "vqmodel")


class Linear(nn.Linear):
    """Once packed, it has the parameters `panels` and `scales` in place of `weight`.

    `state_dict` still gives the weight. `to` and `load_state_dict` pack it again, and `train`
    leaves it unpacked.
    """

    out_dtype: torch.dtype | None = None

    def forward(self, input: Tensor) -> Tensor:
        return lk.nn.linear(input, *self.operands(), out_dtype=self.out_dtype)

    def operands(self) -> tuple[Tensor | PackedWeight, Tensor | None]:
        """The weight and the bias, as `lk.nn.linear` takes them."""
        packed = self._packed()
        if packed is None:
            return self.weight, self.bias
        return packed, self._parameters["bias"]

    def pack(self, dtype: torch.dtype, weight: Tensor | None = None) -> None:
        """Packs `weight`, or its own, and keeps no reference to it."""
        if weight is None:
            self.unpack()
            weight = self.weight
        self._hold(lk.nn.pack(weight if weight.dtype in FLOATS else weight.float(), dtype))

    def unpack(self) -> None:
        packed = self._packed()
        if packed is not None:
            self.weight = nn.Parameter(packed.unpack().detach(), packed.panels.requires_grad)

    def _packed(self) -> PackedWeight | None:
        held: dict[str, Any] = self._parameters  # ten times quicker than a module's attributes
        if "panels" not in held:
            return None
        return PackedWeight(held["panels"], held["scales"], (self.out_features, self.in_features))

    def _hold(self, packed: PackedWeight) -> None:
        self._parameters.pop("weight", None)
        self.out_features, self.in_features = packed.shape
        for name, tensor in (("panels", packed.panels), ("scales", packed.scales)):
            self._parameters[name] = None if tensor is None else nn.Parameter(tensor, False)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "panels" in self._parameters:
            # A copy would silently lose whatever is written to it.
            raise AttributeError(
                "this layer's weight is packed; read it from state_dict(), or call train() on the "
                "model to unpack its weights"
            )
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            self._parameters.pop("panels", None)
            self._parameters.pop("scales", None)
        super().register_parameter(name, param)

    def train(self, mode: bool = True) -> "Linear":
        if mode:
            self.unpack()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        packed = self._packed()
        if packed is None:
            return super()._apply(fn, recurse)
        moved = fn(torch.empty(0, dtype=packed.dtype, device="cpu"))
        if moved.is_cpu and moved.dtype == packed.dtype:
            return super()._apply(lambda x: fn(x).contiguous(), recurse)  # undoes channels_last
        self.unpack()
        super()._apply(fn, recurse)
        if packs(moved.device, moved.dtype) and not self.weight.requires_grad:
            self.pack(moved.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        packed = self._packed()
        if packed is not None:
            del destination[prefix + "panels"]
            destination.pop(prefix + "scales", None)
            destination[prefix + "weight"] = packed.unpack().detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        packed = self._packed()
        self.unpack()
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if packed is None:
            return
        if prefix + "weight" not in state_dict:
            self._hold(packed)
        elif self.weight.is_cpu and self.weight.dtype == packed.dtype:
            self.pack(packed.panels.dtype)


class Head(Linear):
    """Gives fp32 logits in any dtype: guidance would multiply the error of rounding them."""

    out_dtype = torch.float32


def take(weight: Tensor, bias: Tensor | None = None, kind: type[Linear] = Linear) -> Linear:
    """A frozen layer that holds these tensors themselves."""
    layer = kind(1, 1, bias=False, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, False)
    return layer


def packs(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether products of `dtype` are packed on `device`. Refuses int16 where they are not."""
    native = lk.nn.is_batch_invariant(device)
    if dtype == torch.int16 and device.type != "cpu":
        raise BadValue(f"int16 is for a CPU, and the device is {device}; use bfloat16 there")
    if dtype == torch.int16 and not native:
        raise BadValue(
            "int16 needs the CPU extension, and `python -m lantern_kernels` says why that does not "
            "load; use float32 without it"
        )
    return native and dtype in (torch.int16, *FLOATS)


def default_dtype(device: torch.device) -> torch.dtype:
    """int16 on x86-64, where one instruction does twice the products that it does in fp32."""
    if device.type != "cpu":
        return torch.bfloat16
    faster = platform.machine() == "x86_64" and lk.nn.is_batch_invariant(device)
    return torch.int16 if faster else torch.float32


def activation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of everything but the products' weights, in a model loaded as `dtype`."""
    return torch.float32 if dtype == torch.int16 else dtype


def weight_dtype(module: nn.Module) -> torch.dtype:
    """The dtype that `module` was loaded or converted as."""
    dtypes = [weight.dtype for weight in module.parameters()]
    return torch.int16 if torch.int16 in dtypes else dtypes[0]


def pack(module: nn.Module, dtype: torch.dtype) -> None:
    """Packs every `Linear` in `module`, if its device has packed products of `dtype`.

    Their weights may be of any float dtype. Nothing else is converted, a bias included.
    """
    for part in module.modules():
        if isinstance(part, Linear) and packs(next(part.parameters()).device, dtype):
            part.pack(dtype)


def batch_invariant(model: nn.Module) -> bool:
    """Whether the model's logits have the same bits in any tree and batch, and on any threads.

    That takes the `cpu` back end, and no code but this package's: no subclass, wrapper or hook.
    """
    first = next(model.parameters())
    if first.dtype not in FLOATS or not lk.nn.is_batch_invariant(first.device):
        return False
    for name, part in model.named_modules():
        if name.partition(".")[0] in _PIXEL_DECODERS:
            continue
        ours = type(part).__module__.startswith(f"{__package__}.") or type(part) in _HOLDERS
        if not ours or part._forward_hooks or part._forward_pre_hooks:
            return False
    return True
