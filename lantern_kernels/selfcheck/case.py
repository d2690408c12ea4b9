"""An operation as a function of tensors alone, with seeded inputs at any size.

Back ends round differently, so the inputs keep clear of close calls: guidance scales are powers of
two, and what must be sorted or summed to give an index holds small integers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.tree import Tree


class Sizes(NamedTuple):
    batch: int
    nodes: int  # those of SHORT_TREE or of LONG_TREE
    rows: int  # of a request, where they are no tree
    vocabulary: int
    neighbors: int
    codes: int  # in a proximity table
    heads: int
    head_width: int
    slots: int
    dtype: torch.dtype
    logits_dtype: torch.dtype | None = None  # if it is not `dtype`

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.dtype)

    def probabilities(self) -> Tensor:
        """[B,rows,V], whose sums are exact."""
        p = (4 * torch.randn(self.batch, self.rows, self.vocabulary)).softmax(-1)
        return (4096 * p).floor() / 4096

    def parents(self) -> Tensor:
        """[B,N]: trees with two or three children a node."""
        fans = torch.randint(2, 4, (self.batch, 1))
        return (torch.arange(self.nodes) - 1) // fans

    def lengths(self) -> Tensor:
        """[B]: prefixes that leave room for a tree."""
        return self.slots - self.nodes - torch.randint(self.slots // 4, (self.batch,))


TINY = Sizes(2, 5, 2, 12, 6, 9, 2, 8, 48, torch.float32)
SMALL = Sizes(2, 59, 10, 2500, 100, 300, 2, 64, 208, torch.bfloat16)
REAL = Sizes(2, 59, 10, 16384, 1000, 16384, 20, 64, 1200, torch.bfloat16)  # LlamaGen-XL's


def _ternary_tree(nodes: int) -> Tree:
    return Tree((torch.arange(nodes, device="cpu") - 1) // 3, backend="reference")


SHORT_TREE = _ternary_tree(5)
LONG_TREE = _ternary_tree(59)


def static_tree(nodes: int) -> Tree:
    return SHORT_TREE if nodes == 5 else LONG_TREE


def dynamic_tree(parents: Tensor, backend: str) -> Tree:
    """For `Sizes.parents`, in a call to some other operation of `backend`."""
    depth = 2 if parents.shape[1] == 5 else 5
    builder = "reference" if backend == "reference" else "auto"
    return Tree(parents, max_depth=depth, max_children=3, backend=builder)


class Case(NamedTuple):
    operation: str
    call: Callable[..., Any]  # takes a back end's name, then the inputs
    make: Callable[[Sizes], Sequence[Tensor]]
    in_place: bool = False
    at_start: bool = True  # whether a decoder checks it before generating
    more_batches: tuple[int, ...] = ()  # at which a GPU kernel takes another schedule

    @property
    def name(self) -> str:
        return self.call.__name__

    def inputs(self, sizes: Sizes, seed: int) -> list[Tensor]:
        """On the CPU, whatever torch's defaults are. Those and its random state are restored."""
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(seed)
                return [x.clone() for x in self.make(sizes)]
        finally:
            torch.set_default_dtype(default_dtype)
