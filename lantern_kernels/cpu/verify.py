"""Launches csrc/cpu/verify.cpp."""

import torch
from torch import Tensor

from ..core import rules
from ..core.arguments import Drafts, Pooling, Target
from ..core.verdict import packed_size
from .extension import native


def verify(
    target: Target, drafts: Drafts, pooling: Pooling, from_logits: bool = False
) -> list[Tensor]:
    """With `from_logits`, `drafts.probs` holds logits, and may stop short of the last leaves."""
    tokens = drafts.tokens
    spent = None
    out = tokens.new_empty(packed_size(*tokens.shape), dtype=torch.int64)
    if pooling.kind == rules.BOUNDED_TV:
        spent = tokens.new_empty(tokens.shape, dtype=torch.float32)
    native.verify(target, drafts, pooling, out=out, spent=spent, from_logits=from_logits)
    return [out] if spent is None else [out, spent]
