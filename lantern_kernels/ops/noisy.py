"""Sampling and verification under shared noise: see docs/verify.md."""

from torch import Tensor

from ..core import checks
from ..core.arguments import Drafts
from ..core.outputs import empty_top, empty_verdict
from ..core.verdict import NoisyVerdict
from ..dispatch import library
from ..reference import noisy as reference
from . import settings
from .tree import Tree
from .verify import read_tree

MAX_KEPT = 32  # a warp holds them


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
    batch, nodes, _ = logits.shape
    device = logits.device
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
