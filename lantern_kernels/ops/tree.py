"""A draft tree's shape, prepared once for `verify` and for every layer's attention."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import checks
from ..core.mode import may_read
from ..core.versions import is_compiling
from ..dispatch import library
from ..reference.tree import build_tree, unpack

Device = torch.device | str | None


def _fake(parents: Tensor) -> tuple[Tensor, Tensor]:
    batch, nodes = parents.shape
    words = parents.new_empty((batch, nodes, (nodes + 31) // 32), dtype=torch.int32)
    return parents.new_empty((batch, nodes), dtype=torch.int64), words


_build = library.define(build_tree, _fake)


class Tree:
    """One tree for all requests (`parents` [N]) or one for each ([B,N]).

    Entry 0 is -1 and every other is a lower index. `max_depth` (the root is at 0) and
    `max_children` let the reference run without reading the device; `verify` gives BAD_TREE to a
    request whose unpadded nodes exceed them. A tree built on the CPU measures its own bounds, and
    is copied to any device that uses it, once.

    Attributes:
        parents: as given.
        depth: int64, of the same shape.
        ancestors: int32 [...,N,ceil(N/32)]. Bit j % 32 of word j // 32 in row n says that node j
            is n or its ancestor.
    """

    def __init__(
        self,
        parents: Tensor | Sequence[int] | Sequence[Sequence[int]],
        *,
        max_depth: int | None = None,
        max_children: int | None = None,
        backend: str = "auto",
    ) -> None:
        if isinstance(parents, (list, tuple)):
            parents = torch.tensor(parents)
        checks.tensor("parents", parents, checks.INDICES)
        assert isinstance(parents, Tensor)
        if parents.ndim not in (1, 2):
            raise ValueError(f"parents must have shape [N] or [B,N], not {list(parents.shape)}")
        nodes = parents.shape[-1]
        checks.size("parents", "nodes", nodes, checks.MAX_NODES)
        if max_depth is not None:
            max_depth = checks.integer("max_depth", max_depth, 0)
        if max_children is not None:
            max_children = checks.integer("max_children", max_children, 0)
        rows = parents.reshape(-1, nodes)
        depth, ancestors = _build(rows, backend)
        if len(rows) and may_read(rows):
            if max_depth is None:
                max_depth = int(depth.max())
            if max_children is None:
                linked = (depth > 0).long()
                counts = torch.zeros_like(depth).scatter_add_(1, rows.long() * linked, linked)
                max_children = int(counts.max())
        self.parents = parents
        self.depth = depth.view(parents.shape)
        self.ancestors = ancestors if parents.ndim == 2 else ancestors[0]
        self.max_depth = max_depth
        self.max_children = max_children
        self._copies: dict[torch.device, Tree] = {}

    @classmethod
    def from_choices(cls, paths: Sequence[Sequence[int]], *, device: Device = None) -> "Tree":
        """From Medusa's and EAGLE's lists of child ranks. Nodes are ordered by (depth, path)."""
        try:
            ranks = [tuple(checks.integer("a rank in paths", r, 0) for r in p) for p in paths]
        except TypeError:
            raise TypeError("paths must be lists of child ranks, like [[0], [1], [0, 0]]") from None
        index: dict[tuple[int, ...], int] = {(): 0}
        parents = [-1]
        for path in sorted(ranks, key=lambda path: (len(path), path)):
            if path in index:
                raise ValueError(f"paths repeats {list(path)} (the root is implied)")
            elder = (*path[:-1], path[-1] - 1) if path[-1] else path[:-1]
            if elder not in index:
                raise ValueError(f"paths has a gap: {list(path)} needs {list(elder)}")
            index[path] = len(parents)
            parents.append(index[path[:-1]])
        checks.size("paths, with the root,", "nodes", len(parents), checks.MAX_NODES)
        return cls._static(parents, device)

    @classmethod
    def chain(cls, n: int, *, device: Device = None) -> "Tree":
        """`n` nodes in a line, the root included."""
        n = checks.integer("n", n, 1, checks.MAX_NODES)
        return cls._static(list(range(-1, n - 1)), device)

    @classmethod
    def _static(cls, parents: list[int], device: Device) -> "Tree":
        tree = cls(torch.tensor(parents, device="cpu"))
        return tree if device is None else tree.to(device)

    @property
    def mask(self) -> Tensor:
        """bool [...,N,N]: whether the row's node sees the column's."""
        return unpack(self.ancestors)

    def to(self, device: torch.device | str) -> "Tree":
        """This tree on `device`. The copy is kept, so a graph may hold its addresses."""
        device = torch.device(device)
        if device == self.parents.device:
            return self
        if device not in self._copies and is_compiling():  # torch 2.4 cannot trace `copy.copy`
            bounds = {"max_depth": self.max_depth, "max_children": self.max_children}
            self._copies[device] = Tree(self.parents.to(device), **bounds, backend="auto")
        if device not in self._copies:
            moved = copy.copy(self)
            moved.parents = self.parents.to(device)
            moved.depth = self.depth.to(device)
            moved.ancestors = self.ancestors.to(device)
            moved._copies = {}
            self._copies[device] = moved
        return self._copies[device]

    def _serve(self, name: str, batch: int, device: torch.device) -> "Tree":
        """This tree, checked against a call's batch and on its device."""
        tree = self
        if self.parents.device != device:
            if self.parents.device.type != "cpu":
                checks.tensor(name, self.parents, checks.INDICES, None, device)
            tree = self.to(device)
        if tree.parents.ndim == 2 and len(tree.parents) != batch:
            raise ValueError(f"{name} holds {len(tree.parents)} trees for a batch of {batch}")
        return tree

    def __repr__(self) -> str:
        bounds = f"max_depth={self.max_depth}, max_children={self.max_children}"
        return f"Tree({self.parents}, {bounds})"
