"""Jacobi's chain, improved by an EAGLE draft model whose errors in the last pass are added back.

The draft model errs at a position much as it erred there one pass ago. The chain is sampled and
checked by `lk.verify`, so every rule applies to it. It stays lossless because a guess's
distribution depends only on the guesses before it, and never on its own uniforms.
"""

import torch
from torch import Tensor

from lantern_kernels.drafting import couple

from ..engine.batch import Batch
from ..engine.drafter import Draft, Scored
from ..models.base import ImageModel, Prefix
from ..models.eagle import Eagle
from .eagle import DraftModel, spread, states_at, zero_states
from .jacobi import Jacobi, window_of

SWEEPS = 3
OTHER_TOKEN = 0.75  # the share of an error that is added back where the token has changed since


class Corrected(Jacobi):
    """Besides Jacobi's window, its memory has, for each node of the next chain:

    `before` [B,rows,N,width]: the hidden state at the node's parent. Only the root's is current.
    `error` [B,rows,N,width]: the hidden state at the node, less its guess, in the last pass.
    `scored` [B,N]: the node's token in that pass.

    `past_states` and `past_tokens` are rings, by position, that reach one image row back.
    """

    def __init__(self, model: ImageModel, eagle: Eagle, nodes: int) -> None:
        super().__init__(model, nodes)
        self.draft_model = DraftModel(model, eagle)
        self.draws = 4 * self.nodes
        self.sweeps = min(SWEEPS, max(1, self.nodes // 4))  # a short chain does not repay more

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        ring = batch.model.row + self.nodes + 1
        own = {
            "before": zero_states(batch, self.nodes),
            "error": zero_states(batch, self.nodes),
            "scored": batch.tokens.new_zeros(batch.size, self.nodes),
            "past_states": zero_states(batch, ring),
            "past_tokens": batch.tokens.new_zeros(batch.size, ring),
        }
        return super().allocate(batch) | self.draft_model.allocate(batch, self.nodes) | own

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        super().begin(batch, prefix, states)
        self.draft_model.begin(batch, prefix, states)
        newest = batch.guidance.by_request(states[:, -1:])
        batch.memory["before"].copy_(newest)
        batch.memory["past_states"].copy_(newest)

    def _read(self, batch: Batch, tokens: Tensor, before: Tensor) -> Tensor:
        """The guessed hidden states of the chain. `before` and they are [B,rows,N,width]."""
        order = self.tree.depth
        inputs = self.draft_model.inputs(tokens, order, before.flatten(0, 1), order)
        guesses = self.draft_model.run(batch, self.tree, batch.root.flatten() - 1, inputs)
        return batch.guidance.by_request(guesses)

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        nodes = self.nodes
        memory = batch.memory
        before = memory["before"][:, :, :nodes]
        error = memory["error"][:, :, :nodes]
        window = self.jacobi.window(window_of(batch))
        pairs = uniforms[:, self.jacobi.draws :].unflatten(1, (-1, 2))
        guess, probs = window
        for _ in range(self.sweeps):
            tokens = torch.cat([batch.last, guess[:, :-1]], 1)
            share = torch.where(tokens == memory["scored"][:, :nodes], 1.0, OTHER_TOKEN)
            states = self._read(batch, tokens, before) + (share[:, None, :, None] * error).to(error)
            before = torch.cat([before[:, :, :1], states[:, :, :-1]], 2)
            q = batch.probabilities(batch.logits(states.flatten(0, 1), self.tree.depth))
            guess, probs = couple(q, window.probs, window.guess, pairs, batch.temperature)
        window.guess.copy_(guess)  # `slide` couples these, beside the draft's probs
        return Draft(torch.cat([batch.last, guess[:, :-1]], 1), self.tree, probs)

    def observe(self, batch: Batch, scored: Scored) -> None:
        nodes = self.nodes
        memory = batch.memory
        order = self.tree.depth
        tokens = scored.draft.tokens
        states = batch.guidance.by_request(scored.states)
        before = memory["before"][:, :, :nodes]
        # This pass also leaves the accepted nodes in the draft model's cache, with true inputs.
        parents = torch.cat([before[:, :, :1], states[:, :, :-1]], 2)
        error = states - self._read(batch, tokens, parents)

        root = batch.count[:, None] - 1
        ring = memory["past_tokens"].shape[1]
        entries = (root + order) % ring
        memory["past_tokens"].scatter_(1, entries, tokens)
        memory["past_states"].scatter_(2, spread(entries, states), states)

        def remembered(node: Tensor) -> Tensor:
            """Ring entries for the chain's `node`s. One past its end looks straight up instead."""
            row = batch.model.row
            position = root + node + (nodes - 1 - node).clamp(max=0) // row * row
            return torch.where(position < 0, root + nodes - 1, position) % ring

        old = scored.verdict.length[:, None] + order  # the next chain's nodes, in this one
        before.copy_(states_at(memory["past_states"], remembered(old - 1)))
        known = (old < nodes)[:, None, :, None]
        nearest = old.clamp(max=nodes - 1)
        memory["error"][:, :, :nodes] = torch.where(known, states_at(error, nearest), 0)
        memory["scored"][:, :nodes] = tokens.gather(1, nearest)
        self.slide(batch, scored, memory["past_tokens"].gather(1, remembered(old + 1)))
