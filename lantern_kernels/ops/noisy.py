"""Sampling and verification under shared noise: see docs/shared-noise.md."""

import torch
from torch import Tensor
from torch.utils import _pytree

from .. import checks
from ..arguments import Drafts, Target
from ..reference import noisy as reference
from ..tree import Tree
from ..verdict import Verdict, packed_size
from . import library, settings
from .verify import read_tree

MAX_KEPT = 32  # a warp holds them


class NoisyVerdict(Verdict):
    """A `Verdict` with every node's best tokens. Only `verify_with_noise` makes one."""

    def __init__(self, batch: int, nodes: int, packed: Tensor, *kept: Tensor) -> None:
        super().__init__(batch, nodes, packed)
        self._kept = kept

    @property
    def top_tokens(self) -> Tensor:
        """int64 [B,N,keep], as from `noisy_top_k`. -1 at padding, and if no row was read."""
        return self._kept[0] if self._kept else self._none(torch.int64)

    @property
    def top_scores(self) -> Tensor:
        """fp32 [B,N,keep]: the scores of `top_tokens`."""
        return self._kept[1] if self._kept else self._none(torch.float32)

    def _none(self, dtype: torch.dtype) -> Tensor:
        return self._packed.new_empty((self._batch, self._nodes, 0), dtype=dtype)


_pytree.register_pytree_node(
    NoisyVerdict,
    lambda verdict: ([verdict._packed, *verdict._kept], (verdict._batch, verdict._nodes)),
    lambda tensors, sizes: NoisyVerdict(*sizes, *tensors),
)


def empty_top(target: Target, k: int) -> list[Tensor]:
    """Room for each row's k tokens and scores."""
    logits = target.logits
    shape = (logits.shape[0], logits.shape[1], k)
    return [logits.new_empty(shape, dtype=dtype) for dtype in (torch.int64, torch.float32)]


def empty_verdict(target: Target, keep: int) -> list[Tensor]:
    packed = target.logits.new_empty(packed_size(*target.logits.shape[:2]), dtype=torch.int64)
    return [packed, *empty_top(target, keep)] if keep else [packed]


_top_k = library.define(reference.noisy_top_k, lambda *args: empty_top(args[0], args[-1]))
_verify = library.define(
    reference.verify_with_noise, lambda *args: empty_verdict(args[0], args[-1])
)


def noisy_top_k(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    k: int,
    *,
    uncond_logits: Tensor | None = None,
    cfg_scale: float | Tensor = 1.0,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    token_range: tuple[int, int] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The k best tokens of each row under Gumbel noise, and their scores, best first.

    A token that survives the filters scores (z - max z) / temperature + noise, where z is its
    guided logit and the noise depends only on the seed, the position and the token. So the first
    token is a sample of p, and the k are a sample without replacement. Temperature 0 has no
    filters and no noise. A tie goes to the lowest id.

    Args:
        logits: [B,M,V]. The settings are `verify`'s.
        seeds: [B].
        positions: [B,M], the position of the token that each row scores. A negative one is
            padding, which has no survivors.
        k: 1 to 32.

    Returns int64 and fp32 [B,M,k], with -1 and -inf past the survivors. A row to which `verify`
    would give BAD_PARAMETER or BAD_LOGITS has -1 and NaN.
    """
    checks.tensor("logits", logits, checks.FLOATS, layout="[B,M,V]")
    target = settings.target(
        logits, uncond_logits, cfg_scale, temperature, top_k, top_p, token_range
    )
    checks.tensor("seeds", seeds, checks.INDICES, logits.shape[:1], logits.device)
    checks.tensor("positions", positions, checks.INDICES, logits.shape[:2], logits.device)
    tokens, scores = _top_k(target, seeds, positions, checks.integer("k", k, 1, MAX_KEPT), backend)
    return tokens, scores


def verify_with_noise(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor | Tree | None = None,
    *,
    seeds: Tensor,
    position: Tensor,
    keep: int = 0,
    uncond_logits: Tensor | None = None,
    cfg_scale: float | Tensor = 1.0,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    token_range: tuple[int, int] | None = None,
    backend: str = "auto",
) -> NoisyVerdict:
    """Follows the child that holds each row's best token under `noisy_top_k`, while there is one.

    The emitted tokens are those that sampling one at a time would give, however the tree was made.

    Args:
        logits, tokens, parents and the settings: as for `verify`.
        seeds: [B].
        position: [B], at least 0: the position of the token that follows the root. Row n uses
            the noise of `position` + n's depth.
        keep: 0 to 32, how many of every node's best tokens to return for later drafting. With 0,
            only the rows on the path need to be read.

    Faults in the tensors' contents do not raise: see `Verdict.status`.
    """
    checks.tensor("logits", logits, checks.FLOATS, layout="[B,N,V]")
    (batch, nodes, _), device = logits.shape, logits.device
    checks.size("logits", "nodes", nodes, checks.MAX_NODES)
    target = settings.target(
        logits, uncond_logits, cfg_scale, temperature, top_k, top_p, token_range
    )
    links, max_depth, max_children = read_tree(tokens, parents, batch, nodes, device)
    checks.tensor("seeds", seeds, checks.INDICES, (batch,), device)
    checks.tensor("position", position, checks.INDICES, (batch,), device)
    keep = checks.integer("keep", keep, 0, MAX_KEPT)
    drafts = Drafts(tokens, links, None, None, max_depth, max_children)
    return NoisyVerdict(batch, nodes, *_verify(target, drafts, seeds, position, keep, backend))
