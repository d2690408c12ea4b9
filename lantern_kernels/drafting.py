"""The operations that drafts are made of, and a decoding step's bookkeeping."""

from .core.arguments import Progress
from .ops.bookkeeping import commit, place_nodes
from .ops.coupling import couple
from .ops.drafting import gather_inputs, likeliest
from .ops.recall import CHOICES, Grown, Memory, empty_memory, grow_tree, remember

__all__ = [
    "CHOICES",
    "Grown",
    "Memory",
    "Progress",
    "commit",
    "couple",
    "empty_memory",
    "gather_inputs",
    "grow_tree",
    "likeliest",
    "place_nodes",
    "remember",
]
