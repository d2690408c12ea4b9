"""Drafts from what earlier passes scored, under shared noise. docs/shared-noise.md explains how."""

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import CHOICES, Grown, Memory, empty_memory, grow_tree, remember

from ..engine import cache
from ..engine.batch import Batch
from ..engine.drafter import Draft, Drafter, Scored
from ..models.base import ImageModel, Prefix
from ..models.eagle import Eagle
from .eagle import Network, spread, states_at


class _Tree(lk.Tree):
    """Takes what `grow_tree` knows of each node through the engine, and back to `observe`."""

    def __init__(self, grown: Grown) -> None:
        most = grown.trust.shape[1] - 1
        super().__init__(grown.parents, max_depth=most, max_children=most)
        self.grown = grown


def _memory(batch: Batch) -> Memory:
    return Memory(*(batch.memory[name] for name in Memory._fields))


class Recall(Drafter):
    """Needs no network. Its memory is a `Memory`, which serves every smaller tree too."""

    shares_noise = capturable = True
    keeps = CHOICES

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        # The spine's far end is seldom accepted, but it has those positions scored ahead of time.
        self.spine = min(nodes * 3 // 4, 12 + nodes * 5 // 16)

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        return empty_memory(batch.size, self.nodes, batch.count.device)._asdict()

    def grow(self, batch: Batch) -> Grown:
        return grow_tree(
            _memory(batch), batch.tokens, batch.count, length=batch.model.length,
            row=batch.model.row, nodes=self.nodes, spine=self.spine, forced=batch.model.forced,
        )  # fmt: skip

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        grown = self.grow(batch)
        return Draft(grown.tokens, _Tree(grown))

    def observe(self, batch: Batch, scored: Scored) -> None:
        tree, verdict = scored.draft.tree, scored.verdict
        assert isinstance(tree, _Tree) and isinstance(verdict, lk.NoisyVerdict)
        top = verdict.top_tokens, verdict.top_scores
        self.learn(batch, scored, remember(_memory(batch), tree.grown, *top, batch.steps))

    def learn(self, batch: Batch, scored: Scored, entries: Tensor) -> None:
        """`entries` [B,N] are where the pass has been remembered."""
        return


class TrainedRecall(Recall):
    """Before the model scores a tree, an EAGLE network does, and the tree is grown again.

    The network errs at a node much as it erred at the most similar node that the model has scored,
    so that error is added back. For each of the E entries, its memory also has:

    `states` [B,rows,E+1,width]: the state at the entry's node. The last is the root's parent's.
    `errors` [B,rows,ring,width]: the model's state there, less the network's.
    """

    def __init__(self, model: ImageModel, eagle: Eagle, nodes: int) -> None:
        super().__init__(nodes)
        self.network, self.order = Network(model, eagle), torch.arange(nodes, device=model.device)
        self.calls = 1 if nodes <= 8 else 2 if nodes <= 16 else 3  # small trees do not repay more

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        memory = empty_memory(batch.size, self.nodes, batch.count.device)
        rows, width = batch.guidance.rows, batch.model.shape.width
        sizes = {"states": memory.keys.shape[2] + 1, "errors": memory.ring}
        states = {
            name: batch.cache.new_zeros(batch.size, rows, n, width) for name, n in sizes.items()
        }
        return memory._asdict() | states | self.network.allocate(batch, self.nodes)

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        self.network.begin(batch, prefix, states)
        batch.memory["states"][:, :, -1] = batch.guidance.by_request(states[:, -1])

    def _guess(
        self, batch: Batch, root: Tensor, grown: Grown, states: Tensor, parents: Tensor
    ) -> Tensor:
        """The network's states [B,rows,N,width], given the parents' at `states[:, :, parents]`."""
        inputs = self.network.inputs(grown.tokens, self.order, states.flatten(0, 1), parents)
        most = self.nodes - 1
        tree = lk.Tree(batch.guidance.each_row(grown.parents), max_depth=most, max_children=most)
        return batch.guidance.by_request(self.network.run(batch, tree, root, inputs))

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        memory, root = _memory(batch), batch.root.flatten() - 1
        states, errors = batch.memory["states"], batch.memory["errors"]
        for _ in range(self.calls):
            grown = self.grow(batch)
            guesses = self._guess(batch, root, grown, states, grown.source)
            error = states_at(errors, grown.nearest)
            guesses.addcmul_(error, grown.trust[:, None, :, None])
            states[:, :, memory.ring : memory.ring + self.nodes] = guesses

            index = None if batch.model.forced is None else batch.guidance.each_row(grown.positions)
            target = batch.target(batch.model.head(guesses.flatten(0, 1), index))
            top = lk.noisy_top_k(seeds=batch.seeds, positions=grown.positions, k=CHOICES, **target)
            remember(memory, grown, *top, None)
        return super().propose(batch, uniforms)

    def learn(self, batch: Batch, scored: Scored, entries: Tensor) -> None:
        assert isinstance(scored.draft.tree, _Tree)
        grown, path, root = scored.draft.tree.grown, scored.verdict.nodes, batch.root.flatten() - 1
        states, true = batch.memory["states"], batch.guidance.by_request(scored.states)
        lineage = torch.cat([states[:, :, -1:], true], 2)  # node n is at n + 1
        guesses = self._guess(batch, root, grown, lineage, grown.parents + 1)
        # That pass had true inputs, so its accepted nodes stay in the network's cache.
        cache.keep_path(batch.memory["network_cache"], path, batch.guidance.by_request(root)[:, 0])

        at = spread(entries, true)
        states.scatter_(2, at, true)
        batch.memory["errors"].scatter_(2, at, true - guesses)
        states[:, :, -1:] = states_at(lineage, path.amax(1, keepdim=True) + 1)
