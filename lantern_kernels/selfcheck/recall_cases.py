"""A case for each of the recall drafter's operations."""

from typing import Any

import torch
from torch import Tensor

from ..ops import recall
from .case import Case, Sizes


def grow_tree(backend: str, *inputs: Tensor) -> Any:
    keys, choices, scores, image, count, fields = inputs
    forced = torch.where(image[0] + image[1] == 4, 1, -1)
    return recall.grow_tree(
        recall.Memory(keys, choices, scores),
        image,
        count,
        length=image.shape[1],
        row=4,
        nodes=fields.shape[2],
        spine=2,
        forced=forced,
        backend=backend,
    )


def remember(backend: str, *inputs: Tensor) -> Any:
    keys, choices, scores, _, count, fields = inputs
    memory = recall.Memory(keys, choices, scores)
    nodes = fields.shape[2]
    best = choices[:, :nodes].long() + 1, scores[:, :nodes] - 1
    tree = recall.Grown(fields, scores[:, :nodes, 0])
    return recall.remember(memory, tree, *best, count, backend=backend), *memory


def _memory(s: Sizes) -> tuple[Tensor, ...]:
    """Entries near each image's end, over so few tokens that many keys nearly match."""
    keys, choices, scores = recall.empty_memory(s.batch, s.nodes, torch.device("cpu"))
    count = s.lengths()
    keys.random_(3)[:, 0] = count[:, None] + torch.randint(6, keys[:, 0].shape)
    scores = -scores.random_(1, 9).cumsum(-1) / 4
    fields = recall.empty_tree(count, s.nodes)[0].random_(3)
    return keys, choices.random_(3), scores, torch.randint(3, (s.batch, s.slots)), count, fields


CASES = [
    Case("grow_tree", grow_tree, _memory),
    Case("remember", remember, _memory, in_place=True),
]
