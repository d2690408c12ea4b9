"""Launches csrc/cpu/recall.cpp."""

from torch import Tensor

from ..reference.recall import Memory, empty_tree
from .extension import native


def grow_tree(
    memory: Memory,
    image: Tensor,
    count: Tensor,
    forced: Tensor | None,
    length: int,
    row: int,
    nodes: int,
    spine: int,
) -> tuple[Tensor, Tensor]:
    fields, trust = empty_tree(count, nodes)
    native.grow_tree(
        memory,
        image=image,
        count=count,
        forced=forced,
        length=length,
        row=row,
        spine=spine,
        fields=fields,
        trust=trust,
    )
    return fields, trust


def remember(
    memory: Memory, fields: Tensor, choices: Tensor, scores: Tensor, steps: Tensor | None
) -> Tensor:
    out = fields.new_empty(fields.shape[1:])
    native.remember(
        memory, fields=fields, top_tokens=choices, top_scores=scores, steps=steps, out=out
    )
    return out
