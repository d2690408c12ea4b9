"""Launches csrc/cuda/verify.cu."""

import torch
from torch import Tensor

from ..core import hardware, rules
from ..core.arguments import Drafts, Pooling, Target
from ..core.verdict import packed_size
from . import arguments, extension
from .arguments import view


def verify(target: Target, drafts: Drafts, pooling: Pooling) -> list[Tensor]:
    logits = target.logits
    tokens = drafts.tokens
    parents = drafts.parents
    batch, nodes = tokens.shape
    device = logits.device
    out = torch.empty(packed_size(batch, nodes), dtype=torch.int64, device=device)
    bounded = pooling.kind == rules.BOUNDED_TV
    spent = [tokens.new_empty((batch, nodes), dtype=torch.float32)] if bounded else []
    scratch = None
    if hardware.block_per_node(batch, nodes, device):
        scratch = torch.empty(batch * (2 * nodes + 1), dtype=torch.int64, device=device)
    links = view(parents)
    if parents is not None and parents.ndim == 1:
        links = *links[:2], (0, *links[2])
    extension.module().verify(
        arguments.logits(target),
        arguments.rule(pooling, target.lo),
        view(tokens),
        links,
        view(drafts.uniforms),
        view(drafts.probs),
        drafts.max_depth,
        drafts.max_children,
        out.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        spent[0].data_ptr() if spent else 0,
        extension.place(logits),
    )
    return [out, *spent]
