"""A pass through a model's blocks: in one call on a CPU, and elsewhere a block at a time."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lantern_kernels.nn import BlockWeights, FusedBlocks, Rotary, add_norm

from .base import Context
from .layers import Attention, Block
from .products import Linear


class _Held(threading.local):
    fused: dict[nn.ModuleList, FusedBlocks | None] | None = None  # None outside `fixed_weights`


_HELD = _Held()


@contextlib.contextmanager
def fixed_weights() -> Iterator[None]:
    """A promise that no layer, weight or hook is replaced between this thread's passes inside.

    Each model's weights are then looked up once. That saves a twentieth of LlamaGen-B's step.
    """
    outer = _HELD.fused
    _HELD.fused = {}
    try:
        yield
    finally:
        _HELD.fused = outer


def _gain(norm: Any) -> Tensor | None:
    if type(norm) is nn.RMSNorm and "weight" in norm._parameters:
        return norm._parameters["weight"]  # ten times quicker than the attribute
    return None if norm is None else norm.weight


def _is_plain(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and not (module._forward_hooks or module._forward_pre_hooks)


def _fuse(blocks: Any) -> FusedBlocks | None:
    """None if one call would skip a hook, or a wrapper such as LoRA."""
    weights = []
    for block in blocks:
        if not _is_plain(block, Block):
            return None
        parts = block._modules  # ten times quicker than a module's attributes
        fields: list[Any] = [_gain(parts.get("attention_norm")), _gain(parts["ffn_norm"])]
        for name in ("qkv", "out", "gate_up", "down"):
            if not _is_plain(parts[name], Linear):
                return None
            fields.append(parts[name].operands())
        weights.append(BlockWeights._make([*fields, block.eps, block.head_norms()]))
    return FusedBlocks(weights)


def _run_fused(
    blocks: nn.ModuleList, x: Tensor, attention: Attention
) -> tuple[Tensor, Tensor] | None:
    start, _, cache, tree, _ = attention.context
    if tree is None or cache is None or not x.is_cpu or torch.compiler.is_compiling():
        return None
    held = {} if _HELD.fused is None else _HELD.fused
    if blocks not in held:
        held[blocks] = _fuse(blocks)
    fused = held[blocks]
    return None if fused is None else fused.run(x, attention.rotation, cache, tree, start)


def run_blocks(
    blocks: nn.ModuleList, norm: nn.RMSNorm | None, x: Tensor, rotary: Rotary, context: Context
) -> Tensor:
    """A model's pass: embeddings [R,M,width] through its blocks, and its final norm if any."""
    attention = Attention(context, rotary, x)
    change = None
    if fused := _run_fused(blocks, x, attention):
        x, change = fused
    else:
        for layer, block in enumerate(blocks):
            x, change = block(x, change, attention, layer)
    if norm is None:
        return x if change is None else x + change
    assert norm.eps is not None
    return add_norm(x, change, norm.weight, norm.eps)[1]
