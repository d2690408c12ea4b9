"""Checks the arguments that turn logits into a distribution."""

import torch
from torch import Tensor

from ..core import checks
from ..core.arguments import Setting, Target

_TINY = torch.finfo(torch.float32).tiny
_ANY = checks.FLOATS + checks.INDICES


def _columns(vocabulary: int, token_range: tuple[int, int] | None) -> tuple[int, int]:
    checks.size("logits", "columns", vocabulary, checks.MAX_VOCABULARY)
    if token_range is None:
        return 0, vocabulary
    if not isinstance(token_range, (tuple, list)) or len(token_range) != 2:
        raise TypeError(f"token_range must be a pair (lo, hi), not {token_range!r}")
    lo = checks.integer("token_range's lo", token_range[0], 0, vocabulary - 1)
    return lo, checks.integer("token_range's hi", token_range[1], lo + 1, vocabulary)


def target(
    logits: Tensor,
    uncond: Tensor | None,
    cfg_scale: Setting,
    temperature: Setting,
    top_k: Setting,
    top_p: Setting,
    token_range: tuple[int, int] | None,
) -> Target:
    """`logits` [B,N,V] must be checked already. Numbers come back as floats."""
    shape = logits.shape
    device = logits.device
    each = (shape[0],)
    lo, hi = _columns(shape[2], token_range)
    if uncond is not None:
        checks.tensor("uncond_logits", uncond, checks.FLOATS, shape, device)
    if isinstance(cfg_scale, Tensor):
        checks.tensor("cfg_scale", cfg_scale, _ANY, each, device)
    else:
        limit = checks.MAX_FLOAT
        cfg_scale = checks.number("cfg_scale", cfg_scale, -limit, limit, "finite")
        if cfg_scale != 1 and uncond is None:
            raise ValueError(f"cfg_scale={cfg_scale} needs uncond_logits")
    if isinstance(temperature, Tensor):
        checks.tensor("temperature", temperature, _ANY, each, device)
    else:
        value = checks.number("temperature", temperature, 0, checks.MAX_FLOAT, "finite and >= 0")
        temperature = _TINY if 0 < value < _TINY else value  # fp32 must not round it to greedy
    if isinstance(top_k, Tensor):
        checks.tensor("top_k", top_k, checks.INDICES, each, device)
    else:
        top_k = float(min(checks.integer("top_k", top_k, -1), checks.MAX_VOCABULARY))
    if isinstance(top_p, Tensor):
        checks.tensor("top_p", top_p, _ANY, each, device)
    else:
        top_p = max(_TINY, checks.number("top_p", top_p, 5e-324, 1, "above 0 and at most 1"))
    return Target(logits, uncond, cfg_scale, temperature, top_k, top_p, lo, hi)
