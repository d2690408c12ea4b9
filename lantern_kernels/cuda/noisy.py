"""Launches csrc/cuda/noisy.cu."""

from typing import Any

from torch import Tensor

from ..core import hardware
from ..core.arguments import Drafts, Target
from ..core.outputs import empty_top, empty_verdict
from . import arguments, extension
from .arguments import view


def _kept(seeds: Tensor, positions: Tensor, k: int, top: list[Tensor]) -> tuple[Any, ...]:
    return view(seeds), view(positions), k, *([x.data_ptr() for x in top] or (0, 0))


def noisy_top_k(target: Target, seeds: Tensor, positions: Tensor, k: int) -> list[Tensor]:
    top = empty_top(target, k)
    kept = _kept(seeds, positions, k, top)
    extension.module().noisy_top_k(arguments.logits(target), kept, extension.place(seeds))
    return top


def verify_with_noise(
    target: Target, drafts: Drafts, seeds: Tensor, position: Tensor, keep: int
) -> list[Tensor]:
    batch, nodes = drafts.tokens.shape
    out, *top = empty_verdict(target, keep)
    per_node = keep or hardware.block_per_node(batch, nodes, out.device)
    scratch = out.new_empty(batch * (nodes + 1)) if per_node else None
    extension.module().verify_with_noise(
        arguments.logits(target),
        _kept(seeds, position, keep, top),
        view(drafts.tokens),
        view(None if drafts.parents is None else drafts.parents.expand(batch, nodes)),
        drafts.max_depth,
        drafts.max_children,
        out.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        extension.place(out),
    )
    return [out, *top]
