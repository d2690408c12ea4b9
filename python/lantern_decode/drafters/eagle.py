"""Running an EAGLE draft model beside the target, and what its trees have in common."""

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


def zero_states(batch: Batch, count: int) -> Tensor:
    """[B,rows,count,width]."""
    return batch.cache.new_zeros(batch.size, batch.guidance.rows, count, batch.model.shape.width)


class DraftModel:
    """An `Eagle` and its cache. It reads a token one slot before the model does."""

    def __init__(self, model: ImageModel, eagle: Eagle) -> None:
        self.eagle = eagle
        self.rotary = model.rotary
        self.ids = drafter_ids(model, torch.arange(model.vocabulary, device=model.device))

    def allocate(self, batch: Batch, nodes: int) -> dict[str, Tensor]:
        """Its part of a drafter's memory, for trees of up to `nodes`."""
        size = (batch.size, batch.guidance.rows, batch.slots + nodes)
        return {  # zeroed, since a step without the draft model leaves its slots unwritten
            "draft_cache": cache.allocate(self.eagle.shape, *size, batch.model).zero_(),
            "draft_start": torch.zeros_like(batch.start),
            "draft_shift": torch.zeros_like(batch.shift),
        }

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> Tensor:
        """Reads up to `batch.last`, and returns its guess of the hidden state there, [R,width]."""
        memory = batch.memory
        guidance = batch.guidance
        memory["draft_start"].copy_(guidance.by_request(drafter_start(batch.model, prefix)))
        memory["draft_shift"].copy_(batch.shift + 1)
        tokens = guidance.each_row(batch.tokens[:, : states.shape[1] - prefix.embeds.shape[1] + 1])
        held = cache.by_layer(memory["draft_cache"])
        return read_sequence(self.eagle, batch.model, prefix, tokens, states, held)[:, -1]

    def inputs(self, tokens: Tensor, picks: Tensor, states: Tensor, parents: Tensor) -> Tensor:
        """[R,M,2*width]: `tokens` [B,C] at `picks`, beside `states` [R,K,width] at `parents`.

        `picks` and `parents` are [M] or [B,M].
        """
        return gather_inputs(
            self.eagle.embed_tokens.weight, self.ids, tokens, picks, states, parents
        )

    def run(self, batch: Batch, tree: lk.Tree, root: Tensor, inputs: Tensor) -> Tensor:
        """Guesses the hidden states [R,M,width] at the last M nodes of `tree`, the rows' tree.

        `root` [R] is its first slot: `batch.context.root` - 1 for a tree rooted at `batch.last`.
        """
        memory = batch.memory
        start = memory["draft_start"].flatten()
        shift = memory["draft_shift"].flatten()
        context = Context(start, shift, cache.by_layer(memory["draft_cache"]), tree, root)
        return self.eagle.run(inputs, self.rotary, context)


class EagleTree(Drafter):
    """Its memory's `state` [B,rows,1,width] guesses the model's hidden state at `batch.last`."""

    capturable = True

    def __init__(self, model: ImageModel, eagle: Eagle, depth: int, expanded: int) -> None:
        """`expanded` is the most nodes that the draft model runs while it drafts."""
        self.draft_model = DraftModel(model, eagle)
        self.depth = depth
        self.expanded = expanded
        self.chain = lk.Tree.chain(self.longest, device=model.device)

    @property
    def longest(self) -> int:
        return self.depth + 1

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        nodes = max(self.expanded, self.longest)
        return {"state": zero_states(batch, 1)} | self.draft_model.allocate(batch, nodes)

    def state(self, batch: Batch) -> Tensor:
        """[R,1,width]."""
        return batch.memory["state"].flatten(0, 1)

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        self.state(batch).copy_(self.draft_model.begin(batch, prefix, states)[:, None])

    def observe(self, batch: Batch, scored: Scored) -> None:
        # Read the accepted path again with the model's true hidden states. The chain has a fixed
        # length, and the next step overwrites whatever follows the path.
        verdict = scored.verdict
        path = verdict.nodes[:, : self.longest]
        inputs = self.draft_model.inputs(verdict.tokens, self.chain.depth, scored.states, path)
        guesses = self.draft_model.run(batch, self.chain, batch.root.flatten(), inputs)
        end = (verdict.length[:, None] - 1).clamp(min=0)
        batch.memory["state"].copy_(states_at(batch.guidance.by_request(guesses), end))
