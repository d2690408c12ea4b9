"""Classifier-free guidance's doubled rows. The engine and the drafters go through this file."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import lantern_kernels as lk

from ..models.base import Prefix


class Guidance(NamedTuple):
    """A request's rows are adjacent, so the first requests of a batch own its first rows.

    The kernels that write the model's inputs, `place_nodes` and `gather_inputs`, rely on that.
    """

    rows: int  # of a request: its prompt's and, if there are 2, its null or negative prompt's

    def each_row(self, x: Tensor) -> Tensor:
        """[B,...] to [R,...]."""
        return x if self.rows == 1 else torch.stack([x, x], 1).flatten(0, 1)

    def by_request(self, x: Tensor) -> Tensor:
        """[R,...] as [B,rows,...]."""
        return x.unflatten(0, (-1, self.rows))

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """[R,...] as the conditional and the unconditional [B,...]."""
        return (logits, None) if self.rows == 1 else (logits[0::2], logits[1::2])

    def tree(self, tree: lk.Tree) -> lk.Tree:
        """The requests' trees as the rows'."""
        if self.rows == 1 or tree.parents.ndim == 1:
            return tree
        parents = self.each_row(tree.parents)
        return lk.Tree(parents, max_depth=tree.max_depth, max_children=tree.max_children)

    def prefix(self, prefix: Prefix, guided: Sequence[bool]) -> Prefix:
        """From a model's order, which is all the prompts and then all the null prompts.

        An unguided request has its prompt in both rows, so that guidance rounds none of its logits.
        """
        pairs = [(i, i + len(guided) * is_guided) for i, is_guided in enumerate(guided)]
        order = torch.tensor(pairs, device=prefix.start.device)
        return prefix.rows(order[:, : self.rows].flatten())
