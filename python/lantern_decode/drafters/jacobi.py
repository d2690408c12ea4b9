"""Coupled Jacobi decoding (arXiv 2410.01699, 2510.24211): the last pass drafts for the next."""

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import couple

from ..engine.batch import Batch
from ..engine.drafter import Draft, Drafter, Scored
from ..models.base import ImageModel, Prefix


class Jacobi(Drafter):
    """In its memory, `guess[:, i]` is the token after node i, and was drawn from `probs[:, i]`."""

    capturable = always_a_chain = True

    def __init__(self, model: ImageModel, nodes: int) -> None:
        self.nodes = min(nodes, model.length)
        self.draws = 2 * self.nodes
        self.tree = lk.Tree.chain(self.nodes, device=model.device)

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        guess = batch.tokens.new_zeros(batch.size, self.nodes)
        probs = guess.new_zeros(*guess.shape, batch.model.vocabulary, dtype=torch.float32)
        return {"guess": guess, "probs": probs}

    def window(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """`guess` and `probs`. The memory may have been made for more nodes."""
        return batch.memory["guess"][:, : self.nodes], batch.memory["probs"][:, : self.nodes]

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        guess, probs = self.window(batch)
        probs.scatter_(2, guess.copy_(batch.last)[..., None], 1.0)

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        guess, probs = self.window(batch)
        return Draft(torch.cat([batch.last, guess[:, :-1]], 1), self.tree, probs)

    def observe(self, batch: Batch, scored: Scored) -> None:
        self.slide(batch, scored, None)

    def slide(self, batch: Batch, scored: Scored, fill: Tensor | None) -> None:
        """Moves the window past the emitted tokens, and couples each guess to this pass's p.

        A guess then follows p and changes as seldom as it can, so later guesses' contexts stay put.
        """
        guess, probs = self.window(batch)
        assert scored.draft.probs is not None
        uniforms = scored.uniforms[:, : 2 * self.nodes].unflatten(1, (-1, 2))
        tokens, sources = couple(
            batch.probabilities(scored.logits), scored.draft.probs, guess, uniforms,
            batch.temperature, scored.verdict.length, fill,
        )  # fmt: skip
        guess.copy_(tokens)
        probs.copy_(sources)
