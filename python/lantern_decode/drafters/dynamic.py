"""EAGLE-2's tree, which LANTERN uses: the drafts with the most probable whole paths."""

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import likeliest

from ..engine.batch import Batch
from ..engine.drafter import Draft
from ..models.base import ImageModel
from ..models.eagle import Eagle
from .eagle import EagleTree


class Dynamic(EagleTree):
    """Each level expands its `beam` best *candidates* into `beam` more each; the best are kept.

    Candidates are numbered a level at a time: the root, its children, then `beam` squared a level.
    """

    def __init__(self, model: ImageModel, eagle: Eagle, nodes: int, depth: int, beam: int) -> None:
        depth = min(depth, nodes - 1)
        beam = min(beam, model.vocabulary, nodes - 1)
        expanded = 1 + (depth - 1) * beam
        super().__init__(model, eagle, depth, expanded)
        level = torch.tensor(
            [0] + [1] * beam + [n for n in range(2, depth + 1) for _ in range(beam**2)]
        )
        self.beam = beam
        self.nodes = min(nodes, len(level))
        # The small cost of a level puts a certain child behind its parent, never level with it.
        self.cost = (-1e-3 * level.float()).to(model.device)
        # For a candidate, the expanded node above it; for an expanded node, its level's first.
        self.above = ((torch.arange(len(level)) - 1).clamp(min=0) // beam).to(model.device)
        firsts = [0] + [int((level < n).sum()) for n in range(1, depth) for _ in range(beam)]
        self.firsts = torch.tensor(firsts, device=model.device)
        self.is_root = (torch.arange(self.nodes) == 0).long().to(model.device)

    def tree(self, parents: Tensor) -> lk.Tree:
        return lk.Tree(parents, max_depth=self.depth, max_children=self.beam)

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        beam = self.beam
        states = self.state(batch)
        root = batch.root.flatten() - 1
        tokens = [batch.last]
        scores = [self.cost[:1].expand(batch.size, 1)]
        picks = [self.above[:1].expand(batch.size, 1)]
        beam_scores = scores[0]
        links = -self.is_root[:1].expand(batch.size, 1)
        for level in range(self.depth):
            probs = batch.probabilities(batch.logits(states, level))
            children, child_scores = likeliest(probs, beam_scores, beam)
            tokens.append(children.flatten(1))
            scores.append(child_scores.flatten(1))
            if level + 1 < self.depth:
                beam_scores, best = scores[-1].topk(beam)
                picks.append(best)
                source = best // beam
                links = torch.cat([links, source + (links.shape[1] - states.shape[1])], 1)
                tree = self.tree(batch.guidance.each_row(links))
                inputs = self.draft_model.inputs(tokens[-1], best, states, source)
                states = self.draft_model.run(batch, tree, root, inputs)

        kept = (torch.cat(scores, 1) + self.cost).topk(self.nodes, sorted=False).indices
        kept = kept.float().sort().values.long()  # Gaudi sorts only floats
        parent = (torch.cat(picks, 1) + self.firsts).gather(1, self.above[kept])
        parents = (kept[:, None] < parent[..., None]).sum(2) - self.is_root
        return Draft(torch.cat(tokens, 1).gather(1, kept), self.tree(parents))
