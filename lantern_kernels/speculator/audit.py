"""Finds a token that uncached logits would not have given, however they had been rounded."""

import torch
from torch import Tensor

from ..ops.distribution import distribution
from ..ops.noisy import MAX_KEPT, noisy_top_k
from ..reference import masks
from ..reference.distribution import guide
from .sampling import Arguments

CAUSES = """Likely causes:
- the model does not use the mask or the positions that it was given, or its pass is not causal;
- the mask is boolean where attention adds it to the scores;
- rejected drafts stay in the cache: it was not cropped, or under tree=True not compacted;
- the unconditional rows' cache was not treated as the conditional rows' was;
- the audited pass has another prompt, or other logits processing, than the steps had."""

_BODY_ERROR = 2**-8  # that 16-bit layers leave in a logit, as a share of the logits' spread
_TINY = torch.finfo(torch.float32).tiny
_CERTAIN = 100.0  # log-odds past which a probability is 0 or 1 in fp32


def _rounding(logits: Tensor) -> Tensor:
    """[B,n,1]: how far two passes of a 16-bit model may disagree on one of these logits."""
    logits = logits.float()
    top = logits.amax(2, keepdim=True)
    unmasked = torch.where(masks.far_below(logits), top, logits)
    spread = top - unmasked.amin(2, keepdim=True)
    largest = unmasked.abs().amax(2, keepdim=True)
    # Models often widen their logits, so the values tell how they were rounded, and not the dtype.
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if (unmasked.to(dtype) == unmasked).all():
            break
    return _BODY_ERROR * spread + torch.finfo(dtype).eps * largest


def _guided(target: Arguments) -> tuple[Tensor, Tensor]:
    """The guided logits [B,n,hi], and the error [B,n,1] that the gap between two may have."""
    lo, _ = target["token_range"]
    logits = target["logits"][..., lo:]
    uncond = target["uncond_logits"]
    scale = target["cfg_scale"]
    if isinstance(scale, Tensor):
        scale = scale.float()[:, None, None]
    error = _rounding(logits)
    if uncond is not None:
        uncond = uncond[..., lo:]
        error = abs(scale) * error + abs(1 - scale) * _rounding(uncond)
    z, _ = guide(logits, uncond, scale)
    return torch.nn.functional.pad(z, (lo, 0), value=-torch.inf), error


def _top_p_bounds(target: Arguments, error: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the most [B,n] that top_p may amount to, as the mass above its cut is rounded.

    An `error` [B,n] in the gaps multiplies that mass's odds by up to exp(error / temperature).
    """
    top_p, temperature = (
        torch.as_tensor(target[name], dtype=torch.float32, device=error.device).view(-1, 1)
        for name in ("top_p", "temperature")
    )
    shift = (error / temperature.clamp(min=_TINY)).clamp(max=_CERTAIN)
    least = (top_p.logit() - shift).sigmoid().clamp(min=_TINY)
    most = (top_p.logit() + shift).sigmoid().clamp(min=_TINY)
    return least, most


def mismatches(target: Arguments, tokens: Tensor, seeds: Tensor, first: int) -> Tensor:
    """bool [B,n]: where `tokens`, the generated tokens from number `first`, are not the target's.

    A token gets the benefit of the rounding error. A rival that still beats it is excused if it
    lies within that error of the top-k or top-p cut, which may have removed it.
    """
    batch, count = tokens.shape
    z, error = _guided(target)
    z = z.scatter_add(2, tokens[..., None], error)
    least, most = _top_p_bounds(target, error[..., 0])

    # Each row has its own top_p, so each is a request of its own.
    rows: Arguments = {"logits": z.flatten(0, 1)[:, None]}
    for name in ("temperature", "top_k", "token_range", "backend"):
        value = target[name]
        rows[name] = value.repeat_interleave(count) if isinstance(value, Tensor) else value
    seeds = seeds.repeat_interleave(count)
    positions = torch.arange(first, first + count, device=z.device).repeat(batch)[:, None]
    ranking, _ = noisy_top_k(
        seeds=seeds, positions=positions, k=MAX_KEPT, top_p=most.flatten(), **rows
    )
    ranking = ranking.view(batch, count, -1)

    kept = distribution(top_p=least.flatten(), **rows).view_as(z) > 0
    best_cut = z.masked_fill(kept, -torch.inf).amax(2, keepdim=True)
    excused = z.gather(2, ranking.clamp(min=0)) < best_cut + error
    is_token = ranking == tokens[..., None]
    ahead = is_token.cumsum(2) == 0
    return ~is_token.any(2) | (ahead & ~excused).any(2)
