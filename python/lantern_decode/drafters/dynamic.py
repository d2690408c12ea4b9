"""EAGLE-2's tree, which LANTERN uses: the drafts with the likeliest whole paths."""

import torch
from torch import Tensor

import lantern_kernels as lk

from ..batch import Batch
from ..models.eagle import Eagle
from .base import Draft
from .eagle import EagleDrafter

LEVELS, BEAM, DRAFTS = 5, 10, 58


class Dynamic(EagleDrafter):
    def __init__(self, batch: Batch, network: Eagle) -> None:
        self.beam = min(BEAM, batch.model.vocabulary)
        self.nodes = 1 + min(DRAFTS, self.beam + (LEVELS - 1) * self.beam**2)
        super().__init__(batch, network, LEVELS, 1 + (LEVELS - 1) * self.beam)

    def tree(self, parents: Tensor) -> lk.Tree:
        return lk.Tree(parents, max_depth=LEVELS, max_children=self.beam)

    def propose(self, uniforms: Tensor) -> Draft:
        batch, beam, root, states = self.batch, self.beam, self.batch.last_index(), self.state
        # Every candidate's token, score and parent candidate, a level at a time from the root.
        tokens = [batch.last_token()]
        beam_ids = torch.zeros_like(tokens[0])
        scores, parents = [beam_ids.float()], [beam_ids - 1]
        beam_scores, expanded = scores[0], parents[0]  # `expanded` is the network's own tree
        for level in range(1, LEVELS + 1):
            width, first = states.shape[1], sum(x.shape[1] for x in tokens)
            probs, children = self.probabilities(states, root + level).topk(beam)
            # The small cost of a level puts a certain child behind its parent, never level with it.
            scores.append((probs.log() + (beam_scores[..., None] - 1e-3)).flatten(1))
            tokens.append(children.flatten(1))
            parents.append(beam_ids[..., None].expand_as(children).flatten(1))
            if level < LEVELS:
                beam_scores, best = scores[-1].topk(beam)
                beam_ids, source = first + best, best // beam
                expanded = torch.cat([expanded, source + (expanded.shape[1] - width)], 1)
                tree, before = self.tree(batch.each_row(expanded)), self.pick(states, source)
                states = self.run(tree, root, tokens[-1].gather(1, best), before)

        score = torch.cat(scores, 1).nan_to_num(-torch.inf, neginf=-torch.inf)
        kept = score.topk(self.nodes, sorted=False).indices.float().sort().values.long()
        above = torch.cat(parents, 1).gather(1, kept)
        parent = (kept[:, None] < above[..., None]).sum(2) - (above < 0).long()
        drafts = torch.cat(tokens, 1).gather(1, kept)
        drafts = torch.where(score.gather(1, kept) > -torch.inf, drafts, -1)
        return Draft(drafts, self.tree(parent), self.tree(batch.each_row(parent)))
