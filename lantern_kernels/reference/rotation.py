"""Rotary embedding, and the cache writes as one indexed store."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_NORM_EPS = 1e-5


class Positions(NamedTuple):
    """The fields of ops/rotation.py's `Rotation` and `Rotary`."""

    root: Tensor | None
    depth: Tensor | None
    shift: Tensor
    rates: Tensor
    scale: float
    grid: int


class HeadNorms(NamedTuple):
    """Chameleon's layer norm over each head. All four are given, or none."""

    q_weight: Tensor | None = None  # [H,D]
    q_bias: Tensor | None = None
    k_weight: Tensor | None = None  # [Hkv,D]
    k_bias: Tensor | None = None


def empty_queries(qkv: Tensor, cache: Tensor, *unused: Any) -> Tensor:
    rows, count, columns = qkv.shape
    kv_heads, _, width = cache.shape[3:]
    return qkv.new_empty((rows, columns // width - 2 * kv_heads, count, width))


def _rotate(x: Tensor, positions: Tensor, rates: Tensor, scale: float, grid: int) -> Tensor:
    """`x` is [R,M,heads,D], and `positions` [R,M]."""
    steps = positions[..., None, None]
    gain: Tensor | float
    if grid:
        by_row = torch.arange(len(rates), device=x.device) < len(rates) // 2
        row = steps // grid
        angles = torch.where(by_row, row, steps - row * grid) * rates
        gain = (steps >= 0) * scale
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    else:
        angles = steps * rates
        gain = scale
        a, b = x.chunk(2, -1)
    cos = angles.cos() * gain
    sin = angles.sin() * gain
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if grid else -2).flatten(-2)


def _store(cache: Tensor, layer: int, new: Tensor, first: Tensor) -> None:
    """Writes `new` [R,M,2,Hkv,D] from slot `first` [R,1] on."""
    rows, count, _, heads, _ = new.shape
    slots = cache.shape[4]

    def along(size: int, dim: int) -> Tensor:
        return torch.arange(size, device=new.device).view(size, *[1] * (3 - dim))

    # Rewrite a window that lies wholly in the cache, so that no two writes share a slot. A slot
    # with nothing to receive gets its own contents back.
    window = min(count, slots)
    first = first[..., None, None]
    slot = first.clamp(0, slots - window) + along(window, 1)
    entry = (slot - first)[..., None]
    within = entry.clamp(0, count - 1)
    new = new.gather(1, within.expand(-1, -1, *new.shape[2:]))
    index = (torch.full_like(first, layer), along(2, 2), along(rows, 0), along(heads, 3), slot)
    cache.index_put_(index, torch.where(entry == within, new, cache[index]))


def rotate_and_store(
    qkv: Tensor, cache: Tensor, layer: int, positions: Positions, norms: HeadNorms
) -> Tensor:
    root, depth, shift, rates, scale, grid = positions
    count = qkv.shape[1]
    kv_heads, slots, width = cache.shape[3:]
    qk, v = qkv.unflatten(-1, (-1, width)).split([qkv.shape[2] // width - kv_heads, kv_heads], 2)
    qk = qk.to(torch.promote_types(qk.dtype, torch.float32))
    if norms.q_weight is not None:
        q_weight, q_bias, k_weight, k_bias = (x for x in norms if x is not None)
        qk = F.layer_norm(qk, (width,), eps=HEAD_NORM_EPS)
        qk = qk * torch.cat([q_weight, k_weight]) + torch.cat([q_bias, k_bias])
    root = (torch.zeros_like(shift) if root is None else root)[:, None]
    depth = torch.arange(count, device=qkv.device) if depth is None else depth
    nodes = depth.shape[-1]
    qk = _rotate(qk, root + depth[..., nodes - count :] + shift[:, None], rates, scale, grid)
    q, k = qk.to(qkv.dtype).split([qk.shape[2] - kv_heads, kv_heads], 2)
    first = root.clamp(-nodes, slots) + nodes - count
    _store(cache, layer, torch.stack([k, v], 2).to(cache.dtype), first)
    return q.transpose(1, 2).clone(memory_format=torch.contiguous_format)
