"""The drafts that `Speculator` uses, the operations of tree drafts, and a step's bookkeeping.

A draft object holds settings only. What it knows about a batch of images is in tensors that start
with B, which the caller keeps, and may slice or move between requests. Nothing here reads the
device, so a step may run in a graph.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .core import checks
from .core.arguments import Progress
from .ops import recall
from .ops.bookkeeping import commit, place_nodes
from .ops.coupling import couple
from .ops.drafting import gather_inputs, likeliest
from .ops.recall import Grown, Memory

__all__ = [
    "Grown",
    "Jacobi",
    "Memory",
    "Progress",
    "Recall",
    "Window",
    "commit",
    "couple",
    "gather_inputs",
    "likeliest",
    "place_nodes",
]


@dataclass(frozen=True, eq=False)
class Recall:
    """Drafts from the best tokens of nodes that earlier passes scored, for `verify_with_noise`.

    Attributes:
        nodes: of a tree, the root included.
        length: tokens an image.
        row: tokens in a row of the image, or None if it has no rows.
        forced: [length], the token that each position must take, or -1.
        chain: whether the tree is a chain, which needs only a causal pass.
    """

    nodes: int
    length: int
    row: int | None = None
    forced: Tensor | None = None
    chain: bool = False
    backend: str = "auto"
    keep: ClassVar[int] = recall.CHOICES  # what to pass to `verify_with_noise`

    def __post_init__(self) -> None:
        checks.integer("nodes", self.nodes, 1, checks.MAX_NODES)
        checks.integer("length", self.length, 1, recall.MAX_LENGTH)
        if self.row is not None:
            checks.integer("row", self.row, 1, recall.MAX_LENGTH)

    @property
    def spine(self) -> int:
        """The drafts that form a chain of first choices, before the tree branches.

        Its far end is seldom accepted, but it has those positions scored ahead of time. That gain
        ends two rows ahead.
        """
        if self.chain:
            return self.nodes - 1
        return min(self.nodes * 3 // 4, max(12, 2 * (self.row or self.length)))

    def allocate(self, batch: int, device: torch.device) -> Memory:
        """An empty memory. It also serves every smaller tree."""
        return recall.empty_memory(batch, self.nodes, device)

    def propose(self, memory: Memory, tokens: Tensor, count: Tensor) -> Grown:
        """A tree after the first `count` [B] of `tokens` [B,length]; the last is its root."""
        return recall.grow_tree(
            memory,
            tokens,
            count,
            length=self.length,
            row=self.row or self.length + 1,  # then no token has another above it
            nodes=self.nodes,
            spine=self.spine,
            forced=self.forced,
            backend=self.backend,
        )

    def observe(
        self, memory: Memory, tree: Grown, tokens: Tensor, scores: Tensor, steps: Tensor | None
    ) -> Tensor:
        """Stores each node's best `tokens` and `scores` [B,N,keep], and returns its entry, [B,N].

        `steps` [B] numbers the target's pass. With None they are a draft model's guesses, which
        replace its last guesses.
        """
        return recall.remember(memory, tree, tokens, scores, steps, backend=self.backend)


class Window(NamedTuple):
    """Jacobi's guesses: `guess[:, i]` follows node i, and was drawn from `probs[:, i]`."""

    guess: Tensor  # int64 [B,N]
    probs: Tensor  # fp32 [B,N,V]


@dataclass(frozen=True)
class Jacobi:
    """Coupled Jacobi decoding (arXiv 2410.01699, 2510.24211): each pass drafts for the next.

    The drafts are sampled, so `verify` takes `window(memory).probs` as `draft_probs`.
    """

    nodes: int
    backend: str = "auto"

    def __post_init__(self) -> None:
        checks.integer("nodes", self.nodes, 1, checks.MAX_NODES)

    @property
    def draws(self) -> int:
        """The uniforms that `observe` needs for a request."""
        return 2 * self.nodes

    def allocate(self, batch: int, vocabulary: int, device: torch.device) -> Window:
        """A memory for `begin` to fill. It also serves every shorter chain."""
        guess = torch.zeros(batch, self.nodes, dtype=torch.int64, device=device)
        return Window(guess, guess.new_zeros(batch, self.nodes, vocabulary, dtype=torch.float32))

    def window(self, memory: Window) -> Window:
        """Views of the part of `memory` that this chain uses."""
        checks.tensor("memory.guess", memory.guess, (torch.int64,), layout="[B,N]")
        if memory.guess.shape[1] < self.nodes:
            raise ValueError(f"memory holds {memory.guess.shape[1]} nodes, not {self.nodes}")
        return Window(memory.guess[:, : self.nodes], memory.probs[:, : self.nodes])

    def begin(self, memory: Window, first: Tensor) -> None:
        """Guesses, in a new memory, that the `first` token [B,1] repeats."""
        guess, probs = self.window(memory)
        checks.tensor("first", first, checks.INDICES, (len(guess), 1), guess.device)
        probs.scatter_(2, guess.copy_(first)[..., None], 1.0)

    def propose(self, memory: Window, last: Tensor) -> Tensor:
        """The chain [B,N]: the `last` token [B,1], then the guesses."""
        guess = self.window(memory).guess
        checks.tensor("last", last, checks.INDICES, (len(guess), 1), guess.device)
        return torch.cat([last, guess[:, :-1]], 1)

    def observe(
        self,
        memory: Window,
        p: Tensor,
        emitted: Tensor,
        uniforms: Tensor,
        temperature: Tensor,
        *,
        q: Tensor | None = None,
        fill: Tensor | None = None,
    ) -> None:
        """Moves the window past `emitted` [B] tokens, and couples each guess to this pass's `p`.

        A guess then follows p and changes as seldom as it can, so later guesses' contexts stay put.

        Args:
            p: [B,N,V], from `distribution`.
            uniforms: [B,draws], independent of those that `verify` used.
            temperature: fp32 [B].
            q: what the guesses were drawn from, if not the window's `probs`.
            fill: [B,N], guesses for the positions that enter the window. By default the last one.
        """
        guess, probs = self.window(memory)
        checks.tensor("uniforms", uniforms, (torch.float32,), (len(guess), self.draws))
        pairs = uniforms.unflatten(1, (-1, 2))
        source = probs if q is None else q
        coupled = couple(p, source, guess, pairs, temperature, emitted, fill, backend=self.backend)
        guess.copy_(coupled[0])
        probs.copy_(coupled[1])
