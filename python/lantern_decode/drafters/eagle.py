"""What the two trees that an EAGLE network drafts have in common."""

import torch
from torch import Tensor

import lantern_kernels as lk

from ..batch import Batch
from ..cache import Cache
from ..models.base import Prefix
from ..models.eagle import Eagle, read_sequence
from .base import Drafter


class EagleDrafter(Drafter):
    """`state` [R,1,width] is the network's guess of the target's state at the next root."""

    def __init__(self, batch: Batch, network: Eagle, depth: int, scratch_slots: int) -> None:
        model = batch.model
        self.batch, self.network, self.longest = batch, network, depth + 1
        slots = batch.prefix_slots + model.length + max(scratch_slots, self.longest)
        self.cache = Cache(network.shape, batch.rows, slots, model)
        self.chain = lk.Tree.chain(self.longest, device=model.device)
        self.state = self.cache.data.new_zeros(batch.rows, 1, model.shape.width)
        self.start = torch.zeros_like(batch.start)

    def begin(self, prefix: Prefix, states: Tensor) -> None:
        self.start.copy_(prefix.drafter_start)
        first, attend = self.batch.each_row(self.batch.last_token()), self.cache.prefill(self.start)
        guesses = read_sequence(self.network, self.batch.model, prefix, first, states, attend)
        self.state.copy_(guesses[:, -1:])

    def run(self, tree: lk.Tree, root: Tensor, tokens: Tensor, before: Tensor) -> Tensor:
        """The states after `tokens` [B,M], which are the last M nodes of `tree`.

        `root` [R,1] is the number in the image of that tree's root, and `before` [R,M,width] holds
        the states of the tokens' parents.
        """
        batch, queries = self.batch, tokens.shape[1]
        attend = self.cache.extend(tree, batch.image_slot + root[:, 0] - 1, self.start, queries)
        rotate = batch.model.rotary(batch.origin[:, None] + root + tree.depth[..., -queries:])
        ids = batch.model.drafter_ids(batch.each_row(tokens).clamp(min=0))
        return self.network(ids, before, rotate, attend)

    def probabilities(self, states: Tensor, index: Tensor) -> Tensor:
        """[B,M,V] for the image's token number `index` [R,1], guided and filtered."""
        return lk.distribution(**self.batch.guidance(self.batch.model.head(states, index)))

    def pick(self, states: Tensor, nodes: Tensor) -> Tensor:
        """`states` [R,N,width] at each request's `nodes` [B,M]."""
        index = self.batch.each_row(nodes.clamp(min=0))
        return states.gather(1, index[..., None].expand(-1, -1, states.shape[2]))

    def observe(
        self, verdict: lk.Verdict, states: Tensor, logits: Tensor, uniforms: Tensor
    ) -> None:
        # Read the accepted path again with the target's true states. The chain has a fixed length,
        # and the next step overwrites whatever follows the path.
        path, tokens = verdict.nodes[:, : self.longest], verdict.tokens[:, : self.longest]
        guesses = self.run(self.chain, self.batch.last_index() + 1, tokens, self.pick(states, path))
        self.state.copy_(self.pick(guesses, verdict.length[:, None] - 1))
