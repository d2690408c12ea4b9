"""The arguments that turn logits into a distribution, for `verify` and `distribution`."""

import torch
from torch import Tensor

from .. import checks

_TINY = torch.finfo(torch.float32).tiny
_ANY = checks.FLOATS + checks.INDICES


def columns(vocabulary: int, token_range: tuple[int, int] | None) -> tuple[int, int]:
    checks.size("logits", "columns", vocabulary, checks.MAX_VOCABULARY)
    if token_range is None:
        return 0, vocabulary
    if not isinstance(token_range, (tuple, list)) or len(token_range) != 2:
        raise TypeError(f"token_range must be a pair (lo, hi), not {token_range!r}")
    lo = checks.integer("token_range's lo", token_range[0], 0, vocabulary - 1)
    return lo, checks.integer("token_range's hi", token_range[1], lo + 1, vocabulary)


def split(
    batch: int,
    device: torch.device,
    guided: bool,
    cfg_scale: float | Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
) -> tuple[list[Tensor | None], list[float]]:
    """The four settings, in this order, as [B] tensors and as numbers where those are None."""
    tensors: list[Tensor | None] = [None, None, None, None]
    numbers = [1.0, 1.0, 0.0, 1.0]
    if isinstance(cfg_scale, Tensor):
        checks.tensor("cfg_scale", cfg_scale, _ANY, (batch,), device)
        tensors[0] = cfg_scale
    else:
        limit = checks.MAX_FLOAT
        numbers[0] = checks.number("cfg_scale", cfg_scale, -limit, limit, "finite")
        if cfg_scale != 1 and not guided:
            raise ValueError(f"cfg_scale={cfg_scale} needs uncond_logits")
    if isinstance(temperature, Tensor):
        checks.tensor("temperature", temperature, _ANY, (batch,), device)
        tensors[1] = temperature
    else:
        value = checks.number("temperature", temperature, 0, checks.MAX_FLOAT, "finite and >= 0")
        numbers[1] = _TINY if 0 < value < _TINY else value  # fp32 must not round it to greedy
    if isinstance(top_k, Tensor):
        checks.tensor("top_k", top_k, checks.INDICES, (batch,), device)
        tensors[2] = top_k
    else:
        numbers[2] = float(min(checks.integer("top_k", top_k, -1), checks.MAX_VOCABULARY))
    if isinstance(top_p, Tensor):
        checks.tensor("top_p", top_p, _ANY, (batch,), device)
        tensors[3] = top_p
    else:
        numbers[3] = max(_TINY, checks.number("top_p", top_p, 5e-324, 1, "above 0 and at most 1"))
    return tensors, numbers
