"""Tree attention as masked attention, in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .mode import may_read
from .tree import unpack


def per_request(values: Tensor | None, value: int, like: Tensor) -> Tensor:
    """int64 [B,1]."""
    if values is None:
        return torch.full((like.shape[0], 1), value, dtype=torch.int64, device=like.device)
    return values.long()[:, None]


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ancestors: Tensor,
    prefixes: Tensor | None,
    prefix: int,
    starts: Tensor | None,
    start: int,
    scale: float,
) -> Tensor:
    batch, heads, queries, width = q.shape
    nodes, used = ancestors.shape[1], k.shape[2]
    if batch == 0 or nodes > used:
        return q.new_full((batch, queries, heads, width), torch.nan)
    root = per_request(prefixes, prefix, q)
    fits = (root >= 0) & (root <= used - nodes)
    root = torch.where(fits, root, 0)
    if prefixes is None:
        used = prefix + nodes
    elif may_read(root):
        used = int(root.max()) + nodes

    slots = torch.arange(used, device=q.device)
    node = slots - root  # [B,S]
    before, within = (node < 0) & (slots >= per_request(starts, start, q)), node.clamp(0, nodes - 1)
    in_tree = node == within
    related = unpack(ancestors)[:, nodes - queries :]
    related = related.gather(2, within[:, None].expand(-1, queries, -1))
    seen = before[:, None] | (in_tree[:, None] & related)
    k, v = k[:, :, :used].float(), v[:, :, :used].float()

    def attend(k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(
            q.float(), k, v, seen[:, None], scale=scale, enable_gqa=heads != k.shape[1]
        )

    # An unused slot may hold NaN, which a weight of 0 would not remove. Clearing those slots
    # copies the cache, so a CPU first looks whether it must.
    out = attend(k, v) if may_read(q) else None
    if out is None or out.sum().isnan():
        filled = (before | in_tree)[:, None, :, None]
        out = attend(torch.where(filled, k, 0.0), torch.where(filled, v, 0.0))
    out = torch.where(fits[..., None, None], out.transpose(1, 2), torch.nan)
    return out.to(q.dtype).contiguous()
