"""Launches csrc/cuda/verify.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..verdict import packed_size
from . import arguments, extension
from .arguments import view


def verify(
    logits: Tensor,
    uncond: Tensor | None,
    tokens: Tensor,
    parents: Tensor | None,
    uniforms: Tensor | None,
    draft_probs: Tensor | None,
    neighbors: Tensor | None,
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    kind: int,
    offset: int,
    lo: int,
    hi: int,
    max_depth: int,
    max_children: int,
) -> Tensor:
    batch, nodes = tokens.shape
    device = logits.device
    out = torch.empty(packed_size(batch, nodes), dtype=torch.int64, device=device)
    scratch = None
    if backends.block_per_node(batch, nodes, device):
        scratch = torch.empty(batch * (nodes + 1), dtype=torch.int64, device=device)
    links = view(parents)
    if parents is not None and parents.ndim == 1:
        links = *links[:2], (0, *links[2])
    extension.module().verify(
        arguments.logits(logits, uncond, tensors, numbers, lo, hi),
        arguments.rule(kind, neighbors, tensors[4], numbers[4], offset - lo),
        view(tokens),
        links,
        view(uniforms),
        view(draft_probs),
        max_depth,
        max_children,
        out.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        extension.place(logits),
    )
    return out
