"""What the engine asks of a drafter. docs/extending.md shows how to write one."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

import lantern_kernels as lk

from ..errors import BadType, BadValue
from ..models.base import Prefix
from .batch import Batch


class Draft(NamedTuple):
    """The arguments of `lk.verify` that a drafter decides."""

    tokens: Tensor  # [B,N]: `batch.last`, then the drafts, with -1 for an unused node
    tree: lk.Tree  # one for all requests, or one for each
    probs: Tensor | None = None  # [B,N,V]: what each node's children were sampled from, if sampled

    def check(self, images: int, nodes: int) -> None:
        if not isinstance(self.tree, lk.Tree):
            raise BadType(f"a draft's tree must be a Tree, not {type(self.tree).__name__}")
        if self.tree.parents.shape not in ((nodes,), (images, nodes)):
            shape = list(self.tree.parents.shape)
            raise BadValue(f"a draft's tree must be [{nodes}] or [{images}, {nodes}], not {shape}")


class Scored(NamedTuple):
    """The model's pass over a draft, and the verdict on it."""

    draft: Draft
    uniforms: Tensor  # those that `propose` was given
    states: Tensor  # [R,N,width]: the model's hidden states
    logits: Tensor  # [R,N,V]
    verdict: lk.Verdict


class Drafter(ABC):
    """Proposes a tree of `nodes` nodes, the root included, for every request in a batch.

    Requests move within the batch, and threads share a drafter. So whatever it remembers about an
    image belongs in `batch.memory`, which moves with that image, and is updated in place.
    """

    nodes: int
    draws = 0  # uniforms that it needs for a request in a step
    capturable = False  # whether `propose` and `observe` may run in a graph, as `lk.capture` says
    always_a_chain = False  # if so, an accepted path leaves no gaps in the cache
    shares_noise = False  # whether `lk.verify_with_noise` judges its drafts
    keeps = 0  # that operation's `keep`

    @property
    def longest(self) -> int:
        """The most tokens that a step can emit."""
        return self.nodes

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        """`batch.memory` for new images: tensors on the batch's device that start with B."""
        return {}

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        """Sees the model's hidden `states` [R,P+T,width] for the prompt and T kept tokens.

        One more token has been drawn, so every `count` is T + 1.
        """
        return

    @abstractmethod
    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        """`uniforms` [B,draws] depend only on each request's seed and its number of steps."""

    def observe(self, batch: Batch, scored: Scored) -> None:
        """Called before the batch takes the verdict's tokens."""
        return
