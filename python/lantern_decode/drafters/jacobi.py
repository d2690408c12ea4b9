"""Coupled Jacobi decoding, in which the last pass drafts for the next."""

from torch import Tensor

import lantern_kernels as lk
from lantern_kernels import drafting

from ..engine.batch import Batch
from ..engine.drafter import Draft, Drafter, Scored
from ..models.base import ImageModel, Prefix


def window_of(batch: Batch) -> drafting.Window:
    return drafting.Window(batch.memory["guess"], batch.memory["probs"])


class Jacobi(Drafter):
    capturable = True
    always_a_chain = True

    def __init__(self, model: ImageModel, nodes: int) -> None:
        self.nodes = min(nodes, model.length)
        self.jacobi = drafting.Jacobi(self.nodes)
        self.draws = self.jacobi.draws
        self.tree = lk.Tree.chain(self.nodes, device=model.device)

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        window = self.jacobi.allocate(batch.size, batch.model.vocabulary, batch.count.device)
        return window._asdict()

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        self.jacobi.begin(window_of(batch), batch.last)

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        window = self.jacobi.window(window_of(batch))
        return Draft(self.jacobi.propose(window, batch.last), self.tree, window.probs)

    def observe(self, batch: Batch, scored: Scored) -> None:
        self.slide(batch, scored, None)

    def slide(self, batch: Batch, scored: Scored, fill: Tensor | None) -> None:
        self.jacobi.observe(
            window_of(batch),
            batch.probabilities(scored.logits),
            scored.verdict.length,
            scored.uniforms[:, : self.jacobi.draws],
            batch.temperature,
            q=scored.draft.probs,
            fill=fill,
        )
