"""LANTERN++'s tree: a fixed shape whose children are sampled without replacement."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import likeliest

from ..engine.batch import Batch
from ..engine.drafter import Draft
from ..models.base import ImageModel
from ..models.eagle import Eagle
from .eagle import EagleTree

# The parents in the shape that LANTERN++'s authors use: 5, 13, 16, 14 and 9 drafts a level.
DEFAULT_TREE = (
    [-1, 0, 0, 0, 0, 0]
    + [1, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5]
    + [6, 6, 6, 6, 7, 7, 7, 8, 8, 8, 9, 9, 10, 10, 11, 13]
    + [19, 19, 19, 19, 20, 20, 20, 21, 21, 22, 23, 23, 24, 26]
    + [35, 35, 35, 36, 36, 39, 39, 40, 42]
)


class _Level(NamedTuple):
    """The nodes at one depth that have children. Only they pass through the draft model."""

    nodes: Tensor  # [M]
    above: Tensor  # [M]: each one's parent among the last level's
    tree: lk.Tree  # all such nodes down to this depth
    draws: int  # the most children that one has
    children: Tensor  # the next depth's nodes, as indices among the M * draws


def _plan(tree: lk.Tree, device: torch.device) -> list[_Level]:
    parents = tree.parents.tolist()
    depth = tree.depth.tolist()
    tensor = functools.partial(torch.tensor, device=device)
    inner = sorted(set(parents[1:]))
    links = [-1] + [inner.index(parents[node]) for node in inner[1:]]
    levels = []
    last = [-1]
    for level in range(max(depth)):
        nodes = [node for node in inner if depth[node] == level]
        counts = [parents.count(node) for node in nodes]
        drawn = [i * max(counts) + rank for i, count in enumerate(counts) for rank in range(count)]
        above = [last.index(parents[node]) for node in nodes]
        own = lk.Tree(links[: inner.index(nodes[-1]) + 1]).to(device)
        levels.append(_Level(tensor(nodes), tensor(above), own, max(counts), tensor(drawn)))
        last = nodes
    return levels


class Static(EagleTree):
    def __init__(self, model: ImageModel, eagle: Eagle, tree: lk.Tree) -> None:
        self.tree = tree.to(model.device)
        self.levels = _plan(tree, model.device)
        self.nodes = len(tree.parents)
        self.shares = [len(level.nodes) * level.draws for level in self.levels]
        self.draws = sum(self.shares)
        super().__init__(model, eagle, len(self.levels), self.nodes)

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        root = batch.root.flatten() - 1
        states = self.state(batch)
        tokens = batch.last
        greedy = batch.temperature[:, None, None] == 0
        # `verify` reads no leaf's row, so those are left unwritten.
        sources = uniforms.new_empty(batch.size, self.nodes, batch.model.vocabulary)
        shares = uniforms.split(self.shares, 1)
        for depth, (level, share) in enumerate(zip(self.levels, shares, strict=True)):
            if depth:
                inputs = self.draft_model.inputs(tokens, level.nodes, states, level.above)
                states = self.draft_model.run(batch, level.tree, root, inputs)
            probs = batch.probabilities(batch.logits(states, depth))
            sources.index_copy_(1, level.nodes, probs)
            sampled = lk.sample(probs, share.unflatten(1, (-1, level.draws)))
            drawn = torch.where(greedy, likeliest(probs, None, level.draws)[0], sampled)
            tokens = torch.cat([tokens, drawn.flatten(1)[:, level.children]], 1)
        return Draft(tokens, self.tree, sources)
