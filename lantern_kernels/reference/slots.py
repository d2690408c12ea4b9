"""Finding a request's slots in a KV cache."""

import torch
from torch import Tensor


def per_request(value: int | Tensor, like: Tensor) -> Tensor:
    """int64 [B,1]."""
    if isinstance(value, Tensor):
        return value.long()[:, None]
    return torch.full((like.shape[0], 1), value, dtype=torch.int64, device=like.device)


def locate(cache: Tensor, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The page and the entry in it of `slots` [B,n], and whether it exists (if not, page 0)."""
    size = cache.shape[-2]
    page = pages.long().gather(1, slots // size)
    found = (page >= 0) & (page < cache.shape[-4])
    return torch.where(found, page, 0), slots % size, found
