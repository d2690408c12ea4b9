"""A `Speculator`'s checked settings, and how they turn a model's logits into the kernels' target.

A forced token may lie outside `token_range`, where the kernels cannot emit it. So inside a
`Speculator` the range's first token stands in for it, and `reveal` puts the real one back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..ops import settings

Arguments = dict[str, Any]  # those that `verify`, `verify_with_noise` and `distribution` share


def read_seeds(seeds: Sequence[int] | Tensor, batch: int, device: torch.device) -> Tensor:
    """int64 [B]. A seed of 2**63 or more, as `torch.seed` gives, keeps its 64 bits."""
    if isinstance(seeds, Tensor):
        checks.tensor("seeds", seeds, checks.INDICES, (batch,))
        return seeds.to(device, torch.int64, copy=True)
    if not hasattr(seeds, "__len__"):
        raise TypeError(f"seeds must be a list with one for each request, such as [{seeds!r}]")
    if len(seeds) != batch:
        raise ValueError(f"seeds must have one for each of {batch} requests, not {len(seeds)}")
    whole = [checks.integer("a seed", seed, -(2**63), 2**64 - 1) for seed in seeds]
    return torch.tensor([seed - 2**64 * (seed >= 2**63) for seed in whole], device=device)


def _read_forced(forced: Sequence[int] | Tensor, length: int) -> list[int]:
    if isinstance(forced, Tensor):
        checks.tensor("forced", forced, checks.INDICES, (length,))
        forced = forced.tolist()
    if len(forced) != length:
        raise ValueError(f"forced must have {length} entries, one a position, not {len(forced)}")
    return [checks.integer("an entry of forced", token, -1, 2**31 - 1) for token in forced]


class Sampling:
    """`filters` has cfg_scale, temperature, top_k and top_p. `logits` [B,V] is the first row."""

    def __init__(
        self,
        logits: Tensor,
        uncond_logits: Tensor | None,
        filters: Arguments,
        token_range: tuple[int, int] | None,
        forced: Sequence[int] | Tensor | None,
        length: int,
        backend: str,
    ) -> None:
        checks.tensor("logits", logits, checks.FLOATS, layout="[B,V]")
        self.batch, self.vocabulary = logits.shape
        self.device = logits.device
        if not self.batch:
            raise ValueError("logits must hold at least one request")
        self.guided = uncond_logits is not None
        if uncond_logits is not None:
            checks.tensor("uncond_logits", uncond_logits, checks.FLOATS, logits.shape, self.device)
            uncond_logits = uncond_logits[:, None]
        target = settings.target(logits[:, None], uncond_logits, token_range=token_range, **filters)
        self.lo = target.lo
        self.hi = target.hi
        self.filters = filters
        self.backend = backend

        self._listed = [] if forced is None else _read_forced(forced, length)
        self.forced: Tensor | None = None  # [length]
        self.stand_ins: Tensor | None = None  # [length]: `forced`, as the drafts see it
        if max(self._listed, default=-1) >= 0:
            self.forced = torch.tensor(self._listed, device=self.device)
            self.stand_ins = torch.where(self.forced >= 0, self.lo, -1)

    def check(self, logits: Tensor, uncond_logits: Tensor | None, nodes: int) -> None:
        shape = (self.batch, nodes, self.vocabulary)
        checks.tensor("logits", logits, checks.FLOATS, shape, self.device)
        if uncond_logits is not None:
            checks.tensor("uncond_logits", uncond_logits, checks.FLOATS, shape, self.device)
        if self.guided != (uncond_logits is not None):
            raise ValueError("uncond_logits must be given for every pass or for none")

    def target(
        self,
        logits: Tensor,
        uncond_logits: Tensor | None,
        first: int,
        positions: Tensor | None = None,
    ) -> Arguments:
        """For logits [B,N,V] whose rows score tokens `first` onward, or else `positions` [B,N].

        Those lie between `first` and `first` + N - 1, or are -1 for padding.
        """
        end = first + logits.shape[1]
        rows = [x if x is None else x.detach()[..., : self.hi] for x in (logits, uncond_logits)]
        if max(self._listed[first:end], default=-1) >= 0:
            assert self.forced is not None
            forced = self.forced[first:end] if positions is None else self.forced[positions]
            others = torch.arange(self.hi, device=self.device) != self.lo
            certain = torch.where(others, -torch.inf, 0.0)
            dictated = (forced >= 0)[..., None]
            rows = [x if x is None else torch.where(dictated, certain.to(x), x) for x in rows]
        return self.filters | {
            "logits": rows[0],
            "uncond_logits": rows[1],
            "token_range": (self.lo, self.hi),
            "backend": self.backend,
        }

    def reveal(self, tokens: Tensor, numbers: Tensor | slice) -> Tensor:
        """A copy of `tokens` [B,N], the generated tokens `numbers`, as the model knows them."""
        tokens = tokens.clamp(min=self.lo)  # padding
        if self.forced is None:
            return tokens
        forced = self.forced[numbers]
        return torch.where(forced >= 0, forced, tokens)
