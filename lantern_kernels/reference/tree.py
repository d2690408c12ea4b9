"""Who descends from whom."""

from typing import NamedTuple

import torch
from torch import Tensor


class Lineage(NamedTuple):
    linked: Tensor  # bool [B,N]: the node's parent is a lower index
    parent: Tensor  # [B,N]: that parent, or else the node itself
    children: Tensor  # bool [B,N,N]: the column is the row's child
    ancestors: Tensor  # bool [B,N,N]: the column is the row or its ancestor


def trees_at_once(nodes: int) -> int:
    """How many trees' N x N masks to hold at a time, so that memory grows only as B * N."""
    return 2**20 // nodes**2


def lineage(parents: Tensor) -> Lineage:
    nodes = parents.shape[1]
    index = torch.arange(nodes, device=parents.device)
    linked = (parents >= 0) & (parents < index)
    parent = jump = torch.where(linked, parents, index)
    children = (parent[:, None] == index[:, None]) & linked[:, None]
    ancestors = (index[:, None] == index).expand_as(children)
    reach = 1
    while reach < nodes:  # each round doubles how far up a row has looked
        ancestors = ancestors | ancestors.gather(1, jump[:, :, None].expand_as(children))
        jump = jump.gather(1, jump)
        reach = 2 * reach
    return Lineage(linked, parent, children, ancestors)


def build_tree(parents: Tensor) -> tuple[Tensor, Tensor]:
    size = trees_at_once(parents.shape[1])
    if len(parents) > size:
        depths, words = zip(*map(build_tree, parents.split(size)), strict=True)
        return torch.cat(depths), torch.cat(words)
    ancestors = lineage(parents).ancestors.int()
    bits = torch.nn.functional.pad(ancestors, (0, -parents.shape[1] % 32)).unflatten(2, (-1, 32))
    shifts = torch.arange(32, dtype=torch.int32, device=parents.device)
    return ancestors.sum(2) - 1, (bits << shifts).sum(3).int()


def unpack(words: Tensor) -> Tensor:
    """int32 [...,N,ceil(N/32)] to bool [...,N,N]."""
    shifts = torch.arange(32, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 1).flatten(-2)[..., : words.shape[-2]] != 0
