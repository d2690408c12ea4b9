"""Coupled Jacobi decoding (arXiv 2410.01699, 2510.24211): the last pass drafts for the next."""

import torch
import torch.nn.functional as F
from torch import Tensor

import lantern_kernels as lk

from ..batch import Batch
from ..models.base import Prefix
from .base import Draft, Drafter


class Jacobi(Drafter):
    """`guess[:, i]` is the draft that row i judges, and was drawn from `probs[:, i]`."""

    def __init__(self, batch: Batch, window: int) -> None:
        self.batch, device = batch, batch.model.device
        self.nodes = self.longest = min(window + 1, batch.model.length)
        self.noise = 2 * self.nodes
        self.tree, self.pair = (lk.Tree.chain(n, device=device) for n in (self.nodes, 2))
        self.guess = batch.tokens.new_zeros(batch.size, self.nodes)
        self.probs = torch.zeros(*self.guess.shape, batch.model.vocabulary, device=device)

    def begin(self, prefix: Prefix, states: Tensor) -> None:
        self.guess.copy_(self.batch.last_token())
        self.probs.zero_().scatter_(2, self.guess[..., None], 1.0)

    def propose(self, uniforms: Tensor) -> Draft:
        tokens = torch.cat([self.batch.last_token(), self.guess[:, :-1]], 1)
        return Draft(tokens, self.tree, self.tree, self.probs)

    def observe(
        self, verdict: lk.Verdict, states: Tensor, logits: Tensor, uniforms: Tensor
    ) -> None:
        # Every slot keeps its guess or redraws it as exact verification would. The result follows
        # this pass's p and changes as seldom as it can, so later slots' contexts stay put.
        p = lk.distribution(**self.batch.guidance(logits))
        coupled = lk.verify(
            p.log().flatten(0, 1)[:, None].expand(-1, 2, -1),
            F.pad(self.guess.view(-1, 1), (1, 0)),
            self.pair,
            draft_probs=self.probs.flatten(0, 1)[:, None].expand(-1, 2, -1),
            temperature=0.0 if self.batch.greedy else 1.0,
            uniforms=uniforms.reshape(-1, 2),
        )
        # The window slides past the emitted tokens. New slots copy the last guess, with certainty.
        source = verdict.length[:, None] + torch.arange(self.nodes, device=p.device)
        new, source = (source >= self.nodes)[..., None], source.clamp(max=self.nodes - 1)
        self.guess.copy_(coupled.tokens[:, 0].view_as(source).gather(1, source).clamp(min=0))
        torch.gather(p, 1, source[..., None].expand_as(p), out=self.probs)
        self.probs.masked_fill_(new, 0.0).scatter_add_(2, self.guess[..., None], new.float())
