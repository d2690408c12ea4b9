"""Paged caches, shaped as serving engines shape them."""

import torch

# For each: a page size, the layout, the tensor that it stores given [2,pages,H,size,D], and how it
# takes k and v from that tensor.
ENGINES = {
    "vLLM, keys first": (16, "NHD", lambda x: x.transpose(2, 3).contiguous(), lambda x: x),
    "vLLM, packed": (16, "HND", lambda x: torch.cat([*x], -1), lambda x: x.chunk(2, -1)),
    "SGLang": (1, "NHD", lambda x: x[:, :, :, 0].contiguous(), lambda x: x[:, :, None]),
    "FlashInfer, NHD": (
        3,
        "NHD",
        lambda x: x.permute(1, 0, 3, 2, 4).contiguous(),
        lambda x: x.unbind(1),
    ),
    "FlashInfer, HND": (48, "HND", lambda x: x.transpose(0, 1).contiguous(), lambda x: x.unbind(1)),
}


def paginate(caches, size):
    """[2,B,H,S,D] as shuffled pages [2,pages,H,size,D] and their table. Spare pages hold NaN."""
    cut = caches.unflatten(3, (-1, size)).transpose(2, 3)
    batch, each = cut.shape[1:3]
    order = torch.randperm(batch * each + 2, generator=torch.Generator().manual_seed(0))
    table = order[2:].view(batch, each).to(caches.device)
    pages = caches.new_full((2, len(order), *cut.shape[3:]), torch.nan)
    pages[:, table] = cut
    return pages, table
