"""Drafts from what earlier passes scored, for Gumbel-max sampling with shared noise."""

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels import drafting
from lantern_kernels.drafting import Grown, Memory

from ..engine import cache
from ..engine.batch import Batch
from ..engine.drafter import Draft, Drafter, Scored
from ..models.base import ImageModel, Prefix
from ..models.eagle import Eagle
from .eagle import DraftModel, spread, states_at, zero_states


class _Tree(lk.Tree):
    """Takes what recall knows of each node through the engine, and back to `observe`."""

    def __init__(self, grown: Grown, chain: lk.Tree | None = None) -> None:
        if chain is None:
            most = grown.trust.shape[1] - 1
            super().__init__(grown.parents, max_depth=most, max_children=most)
        else:
            vars(self).update(vars(chain))
        self.grown = grown


def _memory(batch: Batch) -> Memory:
    return Memory(*(batch.memory[name] for name in Memory._fields))


class Recall(Drafter):
    """Needs no draft model. Its memory is a `Memory`, which serves every smaller tree too."""

    shares_noise = True
    capturable = True
    keeps = drafting.Recall.keep

    def __init__(self, model: ImageModel, nodes: int) -> None:
        self.nodes = nodes
        self.recall = drafting.Recall(nodes, model.length, model.row, model.forced)

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        return self.recall.allocate(batch.size, batch.count.device)._asdict()

    def grow(self, batch: Batch) -> Grown:
        return self.recall.propose(_memory(batch), batch.tokens, batch.count)

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        grown = self.grow(batch)
        return Draft(grown.tokens, _Tree(grown))

    def observe(self, batch: Batch, scored: Scored) -> None:
        tree = scored.draft.tree
        verdict = scored.verdict
        assert isinstance(tree, _Tree) and isinstance(verdict, lk.NoisyVerdict)
        entries = self.recall.observe(
            _memory(batch), tree.grown, verdict.top_tokens, verdict.top_scores, batch.steps
        )
        self.learn(batch, scored, entries)

    def learn(self, batch: Batch, scored: Scored, entries: Tensor) -> None:
        """`entries` [B,N] are where the pass has been remembered."""
        return


class ShortRecall(Recall):
    """A tree this small is all spine. As a chain, it needs no new masks and no compaction.

    Only at an image's end does recall offer other branches. They lie past the last token here.
    """

    MOST_NODES = 4
    always_a_chain = True

    def __init__(self, model: ImageModel, nodes: int) -> None:
        super().__init__(model, nodes)
        self.chain = lk.Tree.chain(nodes, device=model.device)

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        grown = self.grow(batch)
        return Draft(grown.tokens, _Tree(grown, self.chain))


class TrainedRecall(Recall):
    """Before the model scores a tree, an EAGLE draft model does, and the tree is grown again.

    The draft model errs at a node much as it erred at the most similar node that the model has
    scored, so that error is added back. For each of the E entries, its memory also has:

    `states` [B,rows,E+1,width]: the hidden state at its node. The last is the root's parent's.
    `errors` [B,rows,ring,width]: the true hidden state there, less its guess.
    """

    def __init__(self, model: ImageModel, eagle: Eagle, nodes: int) -> None:
        super().__init__(model, nodes)
        self.draft_model = DraftModel(model, eagle)
        self.order = torch.arange(nodes, device=model.device)
        self.calls = 1 if nodes <= 8 else 2 if nodes <= 16 else 3  # small trees do not repay more

    def allocate(self, batch: Batch) -> dict[str, Tensor]:
        memory = self.recall.allocate(batch.size, batch.count.device)
        states = {
            "states": zero_states(batch, memory.keys.shape[2] + 1),
            "errors": zero_states(batch, memory.ring),
        }
        return memory._asdict() | states | self.draft_model.allocate(batch, self.nodes)

    def begin(self, batch: Batch, prefix: Prefix, states: Tensor) -> None:
        self.draft_model.begin(batch, prefix, states)
        batch.memory["states"][:, :, -1] = batch.guidance.by_request(states[:, -1])

    def _guess(
        self, batch: Batch, root: Tensor, grown: Grown, states: Tensor, parents: Tensor
    ) -> Tensor:
        """Guessed hidden states [B,rows,N,width], given the parents' at `states[:, :, parents]`."""
        inputs = self.draft_model.inputs(grown.tokens, self.order, states.flatten(0, 1), parents)
        most = self.nodes - 1
        tree = lk.Tree(batch.guidance.each_row(grown.parents), max_depth=most, max_children=most)
        return batch.guidance.by_request(self.draft_model.run(batch, tree, root, inputs))

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        memory = _memory(batch)
        root = batch.root.flatten() - 1
        states = batch.memory["states"]
        errors = batch.memory["errors"]
        for _ in range(self.calls):
            grown = self.grow(batch)
            guesses = self._guess(batch, root, grown, states, grown.source)
            error = states_at(errors, grown.nearest)
            guesses.addcmul_(error, grown.trust[:, None, :, None])
            states[:, :, memory.ring : memory.ring + self.nodes] = guesses

            index = None if batch.model.forced is None else batch.guidance.each_row(grown.positions)
            target = batch.target(batch.model.head(guesses.flatten(0, 1), index))
            tokens, scores = lk.noisy_top_k(
                seeds=batch.seeds, positions=grown.positions, k=self.keeps, **target
            )
            self.recall.observe(memory, grown, tokens, scores, None)
        return super().propose(batch, uniforms)

    def learn(self, batch: Batch, scored: Scored, entries: Tensor) -> None:
        assert isinstance(scored.draft.tree, _Tree)
        grown = scored.draft.tree.grown
        path = scored.verdict.nodes
        root = batch.root.flatten() - 1
        states = batch.memory["states"]
        true = batch.guidance.by_request(scored.states)
        lineage = torch.cat([states[:, :, -1:], true], 2)  # node n is at n + 1
        guesses = self._guess(batch, root, grown, lineage, grown.parents + 1)
        # That pass had true inputs, so its accepted nodes stay in the draft model's cache.
        cache.keep_path(batch.memory["draft_cache"], path, batch.guidance.by_request(root)[:, 0])

        at = spread(entries, true)
        states.scatter_(2, at, true)
        batch.memory["errors"].scatter_(2, at, true - guesses)
        states[:, :, -1:] = states_at(lineage, path.amax(1, keepdim=True) + 1)
