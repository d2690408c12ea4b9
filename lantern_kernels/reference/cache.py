"""Cache compaction as one gather and one scatter."""

import torch
from torch import Tensor

from .attention import per_request
from .mode import may_read


def compact_cache(cache: Tensor, nodes: Tensor, prefixes: Tensor | None, prefix: int) -> None:
    if cache.numel() == 0:
        return
    slots, count = cache.shape[-2], nodes.shape[1]
    if may_read(nodes):
        count = int(((nodes >= 0) * torch.arange(count, device=nodes.device)).max()) + 1
    root = per_request(prefixes, prefix, nodes).clamp(-1, slots)
    # Rewrite a window that lies wholly in the cache, so that no two writes share a slot. A slot
    # with nothing to receive is its own source.
    window = min(count, slots)
    target = root.clamp(0, slots - window) + torch.arange(window, device=nodes.device)
    entry = target - root
    node = nodes.gather(1, entry.clamp(0, count - 1))
    moves = (root >= 0) & (entry >= 0) & (node >= 0) & (node < slots - root)
    source = torch.where(moves, root + node, target)
    shape = (*cache.shape[:-2], window, cache.shape[-1])
    source, target = (x[:, None, :, None].expand(shape) for x in (source, target))
    cache.scatter_(-2, target, cache.gather(-2, source))
