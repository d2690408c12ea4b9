"""Cache compaction as one gather and one scatter."""

import torch
from torch import Tensor

from ..core.mode import may_read
from .slots import locate, per_request


def _move_in_pages(
    cache: Tensor, pages: Tensor, source: Tensor, target: Tensor, moves: Tensor
) -> None:
    """`source` and `target` are slots [B,n]."""
    page, entry, found = locate(cache, pages, torch.cat([source, target], 1))
    moves = (moves & found.unflatten(1, (2, -1)).all(1)).flatten()
    # A skipped move has no slot of its own to rewrite, so it repeats the first real move. With
    # none at all, every move copies one slot onto itself.
    taken = torch.where(moves, torch.arange(len(moves), device=moves.device), moves.int().argmax())
    (from_page, to_page), (from_entry, to_entry) = (
        [half.flatten()[taken] * moves.any() for half in x.chunk(2, 1)] for x in (page, entry)
    )
    # In torch 2.4, assigning to `cache[..., to_page, :, to_entry, :]` writes to a view.
    index = [None] * (cache.ndim - 4) + [to_page, None, to_entry]
    torch.ops.aten.index_put_(cache, index, cache[..., from_page, :, from_entry, :])


def compact_cache(cache: Tensor, nodes: Tensor, prefix: int | Tensor, pages: Tensor | None) -> None:
    if cache.numel() == 0 or nodes.numel() == 0:
        return
    slots = cache.shape[-2] * (1 if pages is None else pages.shape[1])
    count = nodes.shape[1]
    if may_read(nodes):
        count = int(((nodes >= 0) * torch.arange(count, device=nodes.device)).max()) + 1
    root = per_request(prefix, nodes).clamp(-1, slots)
    # Rewrite a window that lies wholly in the cache, so that no two writes share a slot. A slot
    # with nothing to receive is its own source.
    window = min(count, slots)
    target = root.clamp(0, slots - window) + torch.arange(window, device=nodes.device)
    entry = target - root
    node = nodes.gather(1, entry.clamp(0, count - 1))
    moves = (root >= 0) & (entry >= 0) & (node >= 0) & (node < slots - root)
    source = torch.where(moves, root + node, target)
    if pages is not None:
        return _move_in_pages(cache, pages, source, target, moves & (source != target))
    shape = (*cache.shape[:-2], window, cache.shape[-1])
    source, target = (x[:, None, :, None].expand(shape) for x in (source, target))
    cache.scatter_(-2, target, cache.gather(-2, source))
