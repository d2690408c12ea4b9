"""Running an EAGLE network beside the model, and what the trees that it drafts have in common."""

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import gather_inputs

from ..engine import cache
from ..engine.batch import Batch
from ..engine.drafter import Drafter, Scored
from ..models.base import Context, ImageModel, Prefix
from ..models.eagle import Eagle, drafter_ids, drafter_start, read_sequence


def spread(index: Tensor, like: Tensor) -> Tensor:
    """[B,M] as an index along dimension 2 of `like` [B,rows,K,width]."""
    return index[:, None, :, None].expand(-1, like.shape[1], -1, like.shape[3])


def states_at(states: Tensor, index: Tensor) -> Tensor:
    """`states` [B,rows,K,width] at `index` [B,M]."""
    return states.gather(2, spread(index, states))


class Network:
    """The network and its cache. It reads a token one slot before the model does."""

    def __init__(self, model: ImageModel, eagle: Eagle) -> None:
        self.eagle, self.rotary = eagle, model.rotary
        self.ids = drafter_ids(model, torch.arange(model.vocabulary, device=model.device))

    def allocate(self, batch: Batch, nodes: int) -> dict[str, Tensor]:
        """Its part of a drafter's memory, for trees of up to `nodes`."""
        size = batch.size, batch.guidance.rows, batch.slots + nodes
        return {  # zeroed, since a step without the network leaves its slots unwritten
            "network_cache": cache.allocate(self.eagle.shape, *size, batch.model).zero_(),
            "network_start": torch.zeros_like(batch.start),
            "network_shift": torch.zeros_like(batch.shift),
        }

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> Tensor:
        """Reads up to `batch.last`, and returns its guess of the state there, [R,width]."""
        memory, guidance = batch.memory, batch.guidance
        memory["network_start"].copy_(guidance.by_request(drafter_start(batch.model, prefix)))
        memory["network_shift"].copy_(batch.shift + 1)
        tokens = guidance.each_row(batch.tokens[:, : states.shape[1] - prefix.embeds.shape[1] + 1])
        held = cache.by_layer(memory["network_cache"])
        return read_sequence(self.eagle, batch.model, prefix, tokens, states, held)[:, -1]

    def inputs(self, tokens: Tensor, picks: Tensor, states: Tensor, parents: Tensor) -> Tensor:
        """[R,M,2*width]: `tokens` [B,C] at `picks`, beside `states` [R,K,width] at `parents`.

        `picks` and `parents` are [M] or [B,M].
        """
        return gather_inputs(
            self.eagle.embed_tokens.weight, self.ids, tokens, picks, states, parents
        )

    def run(self, batch: Batch, tree: lk.Tree, root: Tensor, inputs: Tensor) -> Tensor:
        """Guesses the states [R,M,width] at the last M nodes of `tree`, the rows' tree.

        `root` [R] is its first slot: `batch.context.root` - 1 for a tree rooted at `batch.last`.
        """
        memory = batch.memory
        start, shift = memory["network_start"].flatten(), memory["network_shift"].flatten()
        context = Context(start, shift, cache.by_layer(memory["network_cache"]), tree, root)
        return self.eagle.run(inputs, self.rotary, context)


class EagleTree(Drafter):
    """Its memory's `state` [B,rows,1,width] is the guess of the model's state at `batch.last`."""

    capturable = True

    def __init__(self, model: ImageModel, eagle: Eagle, depth: int, expanded: int) -> None:
        """`expanded` is the most nodes that the network runs while it drafts."""
        self.network, self.depth, self.expanded = Network(model, eagle), depth, expanded
        self.chain = lk.Tree.chain(self.longest, device=model.device)

    @property
    def longest(self) -> int:
        return self.depth + 1

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        state = batch.cache.new_zeros(batch.size, batch.guidance.rows, 1, batch.model.shape.width)
        return {"state": state} | self.network.allocate(batch, max(self.expanded, self.longest))

    def state(self, batch: Batch) -> Tensor:
        """[R,1,width]."""
        return batch.memory["state"].flatten(0, 1)

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        self.state(batch).copy_(self.network.begin(batch, prefix, states)[:, None])

    def observe(self, batch: Batch, scored: Scored) -> None:
        # Read the accepted path again with the model's true states. The chain has a fixed length,
        # and the next step overwrites whatever follows the path.
        verdict, path = scored.verdict, scored.verdict.nodes[:, : self.longest]
        inputs = self.network.inputs(verdict.tokens, self.chain.depth, scored.states, path)
        guesses = self.network.run(batch, self.chain, batch.root.flatten(), inputs)
        end = (verdict.length[:, None] - 1).clamp(min=0)
        batch.memory["state"].copy_(states_at(batch.guidance.by_request(guesses), end))
