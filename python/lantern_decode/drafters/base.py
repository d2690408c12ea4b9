"""What the decoding loop asks of a drafter."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

import lantern_kernels as lk

from ..batch import Batch
from ..models.base import Prefix


class Draft(NamedTuple):
    tokens: Tensor  # [B,N], the root first
    tree: lk.Tree  # of the B requests
    row_tree: lk.Tree  # of the model's R rows
    probs: Tensor | None = None  # [B,N,V], if the drafts were sampled


class Drafter(ABC):
    """`propose` and `observe` run inside the graph, so they update their state in place."""

    nodes: int
    longest: int  # the most tokens that a step can emit
    noise = 0  # uniforms that it needs for a request in a step

    def begin(self, prefix: Prefix, states: Tensor) -> None:
        """Starts new images, given the target's `states` [R,P,width]. The first token is drawn."""
        return

    @abstractmethod
    def propose(self, uniforms: Tensor) -> Draft: ...

    def observe(
        self, verdict: lk.Verdict, states: Tensor, logits: Tensor, uniforms: Tensor
    ) -> None:
        """Sees the target's pass over the tree, [R,N,...], before the batch takes the verdict."""
        return


class Plain(Drafter):
    """No drafts: the same graph and kernels, a token a step."""

    nodes = longest = 1

    def __init__(self, batch: Batch) -> None:
        self.batch, self.tree = batch, lk.Tree.chain(1, device=batch.model.device)

    def propose(self, uniforms: Tensor) -> Draft:
        return Draft(self.batch.last_token(), self.tree, self.tree)
