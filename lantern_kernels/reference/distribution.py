"""Logits to probabilities. Rows are [B,R,V], and a setting is a number or [B,1,1]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.arguments import Setting, Target
from .masks import hard_masks


class Filters(NamedTuple):
    cfg_scale: Setting
    temperature: Setting
    top_k: Setting
    top_p: Setting


def beside_rows(value: Setting) -> Setting:
    return value.float()[:, None, None] if isinstance(value, Tensor) else value


def read_filters(target: Target) -> tuple[Filters, Tensor]:
    """Also bool [B]: whether a request's own settings are in range."""
    logits, uncond, cfg_scale, temperature, top_k, top_p, _, _ = target
    valid = torch.ones(logits.shape[0], dtype=torch.bool, device=logits.device)
    if isinstance(cfg_scale, Tensor):
        valid = valid & (cfg_scale == 1 if uncond is None else cfg_scale.isfinite())
    if isinstance(temperature, Tensor):
        valid = valid & temperature.isfinite() & (temperature >= 0)
    if isinstance(top_k, Tensor):
        valid = valid & (top_k >= -1)
    if isinstance(top_p, Tensor):
        valid = valid & (top_p > 0) & (top_p <= 1)
    return Filters(*[beside_rows(x) for x in (cfg_scale, temperature, top_k, top_p)]), valid


def guide(logits: Tensor, uncond: Tensor | None, cfg_scale: Setting) -> tuple[Tensor, Tensor]:
    """z, with -inf at hard masks, and bool [B,R]: whether the row is sound."""
    z = cond = logits.float()
    masked = hard_masks(logits)
    sound = cond < torch.inf
    if uncond is not None:
        other = uncond.float()
        masked = masked | hard_masks(uncond)
        # At a scale of 1, rounding in the general formula would part tokens that are tied.
        if isinstance(cfg_scale, Tensor):
            z = torch.where(cfg_scale == 1, cond, other + cfg_scale * (cond - other))
        elif cfg_scale != 1:
            z = other + cfg_scale * (cond - other)
        sound = sound & (other < torch.inf) & (masked | (z.abs() < torch.inf))
    return torch.where(masked, -torch.inf, z), sound.all(-1) & ~masked.all(-1)


def truncate(z: Tensor, filters: Filters) -> Tensor:
    """z, with -inf at the tokens that top-k and top-p cut. At temperature 0 they cut none.

    The filters compare z itself, since dividing by the temperature can only add ties.
    """
    _, temperature, top_k, top_p = filters
    width = z.shape[-1]
    if isinstance(temperature, Tensor):
        greedy = temperature == 0
        temperature = torch.where(greedy, 1.0, temperature)
        top_k = torch.where(greedy, 0.0, top_k)
        top_p = torch.where(greedy, 1.0, top_p)
    elif temperature == 0:
        return z
    peak = z.amax(-1, keepdim=True)

    if isinstance(top_k, Tensor):
        rank = torch.where(top_k >= 1, top_k.clamp(max=width), width).long() - 1
        floor = z.sort(-1, descending=True).values.gather(-1, rank.expand_as(peak))
        z = torch.where(z >= floor, z, -torch.inf)
    elif 1 <= top_k < width:
        floor = z.topk(int(top_k), sorted=False).values.amin(-1, keepdim=True)
        z = torch.where(z >= floor, z, -torch.inf)

    if isinstance(top_p, Tensor) or top_p < 1:
        ordered = z.sort(-1, descending=True).values
        mass = ((ordered - peak) / temperature).softmax(-1).cumsum(-1)
        likelier = F.pad(mass[..., :-1], (1, 0))
        floor = torch.where((likelier < top_p) | (top_p >= 1), ordered, torch.inf)
        z = torch.where(z >= floor.amin(-1, keepdim=True), z, -torch.inf)
    return z


def softmax(z: Tensor, filters: Filters) -> Tensor:
    """p."""
    temperature = filters.temperature + (filters.temperature == 0)  # greedy requests use 1
    return ((truncate(z, filters) - z.amax(-1, keepdim=True)) / temperature).softmax(-1)


def distribution(target: Target) -> Tensor:
    logits = target.logits
    uncond = target.uncond
    lo = target.lo
    hi = target.hi
    filters, valid = read_filters(target)
    uncond = None if uncond is None else uncond[..., lo:hi]
    z, sound = guide(logits[..., lo:hi], uncond, filters.cfg_scale)
    p = F.pad(softmax(z, filters), (lo, logits.shape[-1] - hi))
    return torch.where((sound & valid[:, None])[..., None], p, torch.nan).contiguous()
