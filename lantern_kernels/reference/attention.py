"""Tree attention as masked attention, in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.mode import may_read
from ..core.versions import TORCH
from .slots import locate, per_request
from .tree import unpack


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    if TORCH >= (2, 1):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return F.scaled_dot_product_attention(q * (scale * q.shape[-1] ** 0.5), k, v, mask)


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ancestors: Tensor,
    prefix: int | Tensor,
    start: int | Tensor,
    scale: float,
    pages: Tensor | None,
) -> Tensor:
    """k and v are [B,Hkv,S,D], or [pages,Hkv,page size,D] with `pages`. Returns [B,M,H,D]."""
    batch, heads, queries, width = q.shape
    nodes = ancestors.shape[1]
    used = k.shape[2] * (1 if pages is None else pages.shape[1])
    if batch == 0 or nodes > used:
        return q.new_full((batch, queries, heads, width), torch.nan)
    root = per_request(prefix, q)
    first = per_request(start, q)
    fits = (root >= 0) & (root <= used - nodes)
    root = torch.where(fits, root, 0)
    if not isinstance(prefix, Tensor):
        used = prefix + nodes
    elif may_read(root):
        used = int(root.max()) + nodes

    slots = torch.arange(used, device=q.device)
    node = slots - root  # [B,S]
    filled = (slots >= first) & (node < nodes)
    related = unpack(ancestors)[:, nodes - queries :]
    related = related.gather(2, node.clamp(0, nodes - 1)[:, None].expand(-1, queries, -1))
    seen = filled[:, None] & ((node < 0)[:, None] | related)
    if pages is None:
        k = k[:, :, :used].float()
        v = v[:, :, :used].float()
    else:
        page, entry, found = locate(k, pages, slots.expand(batch, -1))
        fits = fits & (found | ~filled).all(1, keepdim=True)
        k, v = (x[page, :, entry].transpose(1, 2).float() for x in (k, v))
        v = torch.where((found | (node < 0) | (node >= nodes))[:, None, :, None], v, torch.nan)

    def attend(k: Tensor, v: Tensor) -> Tensor:
        # The heads that share a key head go in as one longer run of queries, so that the cache
        # is not repeated. `enable_gqa` would do the same, from torch 2.5 on.
        group = heads // k.shape[1]
        grouped = q.float().reshape(batch, k.shape[1], group * queries, width)
        mask = seen[:, None, None].expand(-1, -1, group, -1, -1).flatten(2, 3)
        return _attention(grouped, k, v, mask, scale).reshape(q.shape)

    # An unused slot may hold NaN, which a weight of 0 would not remove. Clearing those slots
    # copies the cache, so a CPU first looks whether it must.
    out = attend(k, v) if may_read(q) else None
    if out is None or out.sum().isnan():
        kept = filled[:, None, :, None]
        out = attend(torch.where(kept, k, 0.0), torch.where(kept, v, 0.0))
    own = (root + torch.arange(nodes - queries, nodes, device=q.device))[:, None, :, None]
    alone = own < first[..., None, None]  # a node before `start` sees only itself
    if not may_read(alone) or alone.any():
        values = v.gather(2, own.expand(-1, v.shape[1], -1, width))
        out = torch.where(alone, values.repeat_interleave(heads // v.shape[1], 1), out)
    out = torch.where(fits[..., None, None], out.transpose(1, 2), torch.nan)
    return out.to(q.dtype).contiguous()
