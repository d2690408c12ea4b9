"""The recall drafter's two operations, which reference/recall.py explains. Private: no checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import library
from ..reference import recall as reference
from ..reference.recall import CHOICES, KEY, Memory, empty_tree

__all__ = ["CHOICES", "Grown", "Memory", "empty_memory", "grow_tree", "remember"]


class Grown(NamedTuple):
    """A tree for each request. Padding has -1 for its token, parent and position."""

    fields: Tensor  # int64 [FIELDS,B,N]: each node's key, then three more of the properties below
    trust: Tensor  # fp32 [B,N]: from 1, if `nearest` has the same key, to 0, if there is none

    @property
    def positions(self) -> Tensor:
        """Of the tokens that the nodes score."""
        return self.fields[0]

    @property
    def tokens(self) -> Tensor:
        return self.fields[1]

    @property
    def parents(self) -> Tensor:
        return self.fields[KEY]

    @property
    def source(self) -> Tensor:
        """The entry that offered the node's token, or else its parent's source. E at the root."""
        return self.fields[KEY + 1]

    @property
    def nearest(self) -> Tensor:
        """The target's entry that is most like the node."""
        return self.fields[KEY + 2]


def empty_memory(batch: int, most_nodes: int, device: torch.device) -> Memory:
    """It serves any tree of up to `most_nodes`, and holds at least three of the target's passes."""
    entries = max(128, -(-most_nodes // 4) * 16)
    keys = torch.zeros(batch, KEY, entries, dtype=torch.int32, device=device)
    choices = keys.new_zeros(batch, entries, CHOICES)
    return Memory(keys, choices, choices.float())


_grow = library.define(reference.grow_tree, lambda *args: empty_tree(args[2], args[6]))
_remember = library.define(
    reference.remember,
    lambda memory, fields, *_: fields.new_empty(fields.shape[1:]),
    mutates=("memory_keys", "memory_choices", "memory_scores"),
)


def grow_tree(
    memory: Memory, image: Tensor, count: Tensor, *, length: int, row: int, nodes: int, spine: int,
    forced: Tensor | None = None, backend: str = "auto",
) -> Grown:  # fmt: skip
    """Grows `nodes` nodes from the last of the `count` [B] tokens in `image` [B, `length` or more].

    A node's candidate children come from the entry at its position with the least mismatch. The
    first `spine` drafts are a chain of first choices, and the others are taken likeliest path
    first. `row` is the tokens in a row of the image, and `forced` [length] the token that each
    position must take, or -1. The tree stops short of the image's last token, which needs no draft.
    """
    return Grown(*_grow(memory, image, count, forced, length, row, nodes, spine, backend))


def remember(
    memory: Memory, tree: Grown, choices: Tensor, scores: Tensor, steps: Tensor | None, *,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Stores each node's `choices` and `scores` [B,N,CHOICES], and returns its entry, [B,N].

    The target's pass number `steps` [B] takes the next N entries of the ring. With None they are
    guesses, which replace the last guesses.
    """
    return _remember(memory, tree.fields, choices, scores, steps, backend)
