"""A batch of draft trees, checked and ready to walk."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.verdict import Status
from .distribution import Filters, guide
from .masks import all_masks
from .tree import lineage


class Trees(NamedTuple):
    status: Tensor  # [B]
    column: Tensor  # [B,N]: the node's token less `lo`, or 0 where that is not a column
    parent: Tensor  # [B,N]
    depth: Tensor  # [B,N]
    ancestors: Tensor  # bool [B,N,N]
    children: Tensor  # bool [B,N,N]: without padding and repeated siblings


class Rows(NamedTuple):
    """Each [B,N,V], already cut to the token range."""

    logits: Tensor
    uncond: Tensor | None
    draft_probs: Tensor | None
    filters: Filters

    def guided(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """`guide` for the rows of `nodes` [B,R]."""
        uncond = None if self.uncond is None else rows_of(self.uncond, nodes)
        return guide(rows_of(self.logits, nodes), uncond, self.filters.cfg_scale)

    def masked(self, nodes: Tensor, z: Tensor) -> Tensor:
        """bool [B,R,V]: the tokens that may not pool in those rows, given their `z`."""
        if self.uncond is None:
            return all_masks(z, z, None)
        return all_masks(z, rows_of(self.logits, nodes), rows_of(self.uncond, nodes))


class Walk(NamedTuple):
    end: Tensor  # [B,1]: the last accepted node
    fresh: Tensor  # [B,1]: the column that follows it
    relaxed: Tensor  # [B,1]
    sound: Tensor  # bool [B,1]: every row on the way was
    spent: Tensor  # [B,N]: BoundedTV's, by depth


def rows_of(x: Tensor, nodes: Tensor) -> Tensor:
    """[B,N,V] at `nodes` [B,R] to [B,R,V]."""
    return x[torch.arange(x.shape[0], device=x.device)[:, None], nodes]


def read_trees(
    tokens: Tensor, parents: Tensor | None, lo: int, hi: int, max_depth: int, max_children: int
) -> Trees:
    index = torch.arange(tokens.shape[1], device=tokens.device)
    parents = (index - 1 if parents is None else parents).expand_as(tokens)
    linked, parent, children, ancestors = lineage(parents)
    root = index == 0
    padding = (tokens == -1) & (index > 0)
    live = ancestors[:, :, 0] & ~(ancestors & padding[:, None]).any(2)
    depth = ancestors.sum(2) - 1
    children = children & live[:, None]

    broken = torch.where(root, parents != -1, ~linked & ~padding)
    broken = broken | (live & (depth > max_depth)) | (children.sum(2) > max_children)
    inside = (tokens >= lo) & (tokens < hi)
    status = (live & ~root & ~inside).any(1) * int(Status.BAD_TOKEN)
    status = torch.where(broken.any(1), int(Status.BAD_TREE), status)

    twins = (parent[:, :, None] == parent[:, None]) & (tokens[:, :, None] == tokens[:, None])
    repeated = (twins & (index < index[:, None]) & (live & ~root)[:, None]).any(2)
    column = torch.where(inside, tokens - lo, 0).long()
    return Trees(status, column, parent, depth, ancestors, children & ~repeated[:, None])
