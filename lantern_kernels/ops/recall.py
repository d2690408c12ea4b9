"""The two operations of `drafting.Recall`, which reference/recall.py explains."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import recall as reference
from ..reference.recall import CHOICES, FIELDS, KEY, Memory, empty_tree

MAX_LENGTH = 2**24  # positions are int32 in the memory


class Grown(NamedTuple):
    """A tree for each request. Padding has -1 for its token, parent and position."""

    fields: Tensor  # int64 [FIELDS,B,N]: each node's key, then three more of the properties below
    trust: Tensor  # fp32 [B,N]: from 1, if `nearest` has the same key, to 0, if there is none

    @property
    def positions(self) -> Tensor:
        """Of the tokens that the nodes score. Like the other properties, [B,N]."""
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


def _check_memory(memory: Memory, nodes: int) -> tuple[int, torch.device]:
    """Returns its batch and device."""
    keys, choices, scores = memory
    checks.tensor("memory.keys", keys, (torch.int32,), layout="[B,8,E]")
    batch, _, entries = keys.shape
    checks.tensor("memory.keys", keys, (torch.int32,), (batch, KEY, entries))
    shape = (batch, entries, CHOICES)
    checks.tensor("memory.choices", choices, (torch.int32,), shape, keys.device)
    checks.tensor("memory.scores", scores, (torch.float32,), shape, keys.device)
    if entries % 16 or not 4 * nodes <= entries <= 4 * checks.MAX_NODES:
        raise ValueError(f"memory has {entries} entries, so it was not made for {nodes} nodes")
    if not (keys.is_contiguous() and choices.is_contiguous() and scores.is_contiguous()):
        raise ValueError("memory must be contiguous")
    return batch, keys.device


def grow_tree(
    memory: Memory,
    image: Tensor,
    count: Tensor,
    *,
    length: int,
    row: int,
    nodes: int,
    spine: int,
    forced: Tensor | None = None,
    backend: str = "auto",
) -> Grown:
    """Grows `nodes` nodes from the last of the `count` [B] tokens in `image` [B, `length` or more].

    A node's candidate children come from the entry at its position with the least mismatch. The
    first `spine` drafts are a chain of first choices, and the others are taken likeliest path
    first. `row` is the tokens in a row of the image, and `forced` [length] the token that each
    position must take, or -1. The tree stops short of the image's last token, which needs no draft.
    """
    batch, device = _check_memory(memory, nodes)
    checks.tensor("tokens", image, checks.INDICES, layout="[B,length]")
    checks.tensor("tokens", image, checks.INDICES, (batch, max(length, image.shape[1])), device)
    checks.tensor("count", count, checks.INDICES, (batch,), device)
    if forced is not None:
        checks.tensor("forced", forced, checks.INDICES, (length,), device)
    return Grown(*_grow(memory, image, count, forced, length, row, nodes, spine, backend))


def remember(
    memory: Memory,
    tree: Grown,
    choices: Tensor,
    scores: Tensor,
    steps: Tensor | None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Stores each node's `choices` and `scores` [B,N,CHOICES], and returns its entry, [B,N].

    The target's pass number `steps` [B] takes the next N entries of the ring. With None they are
    guesses, which replace the last guesses.
    """
    nodes = tree.fields.shape[-1]
    batch, device = _check_memory(memory, nodes)
    checks.tensor("tree", tree.fields, (torch.int64,), (FIELDS, batch, nodes), device)
    checks.tensor("tokens", choices, checks.INDICES, (batch, nodes, CHOICES), device)
    checks.tensor("scores", scores, (torch.float32,), (batch, nodes, CHOICES), device)
    if steps is not None:
        checks.tensor("steps", steps, checks.INDICES, (batch,), device)
    return _remember(memory, tree.fields.contiguous(), choices, scores, steps, backend)
