"""What a `Speculator` asks the model to score."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks
from ..ops.tree import Tree


class _GuidedTree(Tree):
    """B trees that also serve guidance's doubled batch, in which the unconditional half is last."""

    def _serve(self, name: str, batch: int, device: torch.device) -> Tree:
        if batch == 2 * len(self.parents):
            return self._doubled._serve(name, batch, device)
        return super()._serve(name, batch, device)

    @functools.cached_property
    def _doubled(self) -> Tree:
        parents = self.parents.repeat(2, 1)
        return Tree(parents, max_depth=self.max_depth, max_children=self.max_children)


class Step:
    """One pass of the model. Node n goes in the cache slot of generated token `start` + n.

    Attributes:
        tokens: int64 [B,N], always safe to embed. The first is generated token number `start`, and
            the others are drafts. N shrinks near the end, so that `start` + N < `length`.
        start: the generated tokens that are cached. Overwrite or crop the cache from here.
    """

    def __init__(self, tokens: Tensor, start: int, parents: Tensor | None) -> None:
        self.tokens = tokens
        self.start = start
        self._parents = parents  # [B,N]; None is a chain

    @functools.cached_property
    def tree(self) -> Tree:
        """For `tree_attention`, over B sequences or over guidance's 2B."""
        nodes = self.tokens.shape[1]
        if self._parents is None:
            return Tree.chain(nodes, device=self.tokens.device)
        return _GuidedTree(self._parents, max_depth=nodes - 1, max_children=nodes - 1)

    @property
    def depth(self) -> Tensor:
        """int64 [B,N]: node n has the position of generated token `start` + `depth[:, n]`."""
        return self.tree.depth.expand_as(self.tokens)

    def mask(
        self, prompt: int | Tensor, *, slots: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """An additive attention mask [B,1,N,S]: 0 where a node may look, else `dtype`'s minimum.

        Args:
            prompt: the cache slots that the prompt takes. Or its attention mask, with 0 at padding:
                [B,P], or [2B,P] under guidance, which gives the result 2B rows too.
            slots: S, for a cache of fixed size. By default it ends at the last node.
        """
        batch, nodes = self.tokens.shape
        device = self.tokens.device
        if not isinstance(prompt, Tensor):
            width = checks.integer("prompt", prompt, 0)
            prompt = torch.ones(batch, width, dtype=torch.bool, device=device)
        dtypes = (torch.bool, *checks.INDICES, *checks.FLOATS)
        checks.tensor("prompt", prompt, dtypes, device=device, layout="[B,P]")
        rows = len(prompt)
        if rows not in (batch, 2 * batch):
            raise ValueError(f"prompt must have {batch} rows or {2 * batch}, not {rows}")
        used = prompt.shape[1] + self.start + nodes
        slots = used if slots is None else checks.integer("slots", slots, used)

        cached = F.pad(prompt != 0, (0, self.start), value=True)[:, None].expand(-1, nodes, -1)
        ancestors = self.tree.mask.expand(batch, nodes, nodes).repeat(rows // batch, 1, 1)
        seen = F.pad(torch.cat([cached, ancestors], 2), (0, slots - used))[:, None]
        zeros = torch.zeros(seen.shape, dtype=dtype, device=device)
        return zeros.masked_fill_(~seen, torch.finfo(dtype).min)

    def __repr__(self) -> str:
        return f"Step(start={self.start}, tokens={self.tokens})"
