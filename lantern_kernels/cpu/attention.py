"""Launches csrc/cpu/attention.cpp, or torch's own attention where that has matrix instructions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.slots import per_request
from ..reference.tree import unpack
from .extension import native

_AMX = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("amx_bf16")
_FEW_QUERIES, _FEW_PRODUCTS = 32, 2**24  # in a request; up to these, torch's overhead would show


def _through_torch(
    q: Tensor, k: Tensor, v: Tensor, ancestors: Tensor, prefix: int | Tensor, start: int | Tensor,
    scale: float, out: Tensor,
) -> bool:  # fmt: skip
    """A request at a time, cut to the slots that it uses. False if some request is out of range."""
    _, heads, queries, _ = q.shape
    nodes = ancestors.shape[1]
    spans = torch.cat([per_request(start, q), per_request(prefix, q)], 1).tolist()
    if not all(0 <= first <= root <= k.shape[2] - nodes for first, root in spans):
        return False
    related = unpack(ancestors)[:, nodes - queries :]
    with torch.no_grad():
        for b, (first, root) in enumerate(spans):
            keys, values = (x[b : b + 1, :, first : root + nodes] for x in (k, v))
            seen = F.pad(related[b], (root - first, 0), value=True)
            out[b] = F.scaled_dot_product_attention(
                q[b : b + 1], keys, values, seen, scale=scale, enable_gqa=heads != k.shape[1]
            )[0].transpose(0, 1)
    return True


def tree_attention(
    q: Tensor, k: Tensor, v: Tensor, ancestors: Tensor, prefix: int | Tensor, start: int | Tensor,
    scale: float, pages: Tensor | None,
) -> Tensor:  # fmt: skip
    batch, heads, queries, width = q.shape
    out = q.new_empty((batch, queries, heads, width))
    if _AMX and q.dtype == torch.bfloat16 and pages is None and queries > _FEW_QUERIES:
        large = heads * queries * k.shape[2] * width > _FEW_PRODUCTS
        if large and _through_torch(q, k, v, ancestors, prefix, start, scale, out):
            return out
    native.tree_attention(
        q=q, k=k, v=v, ancestors=ancestors, prefix=prefix, start=start, scale=scale, pages=pages,
        out=out,
    )  # fmt: skip
    return out
