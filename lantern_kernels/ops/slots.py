"""Checks on the arguments that say where a request's nodes and slots lie."""

import torch
from torch import Tensor

from ..core import checks

MAX_SLOTS = 2**30


def slot(name: str, value: int | Tensor, batch: int, device: torch.device) -> int | Tensor:
    if isinstance(value, Tensor):
        checks.tensor(name, value, checks.INDICES, (batch,), device)
        return value
    return checks.integer(name, value, 0, MAX_SLOTS)


def each_request(
    name: str, index: Tensor, batch: int, nodes: int | None, device: torch.device
) -> Tensor:
    """`index`, which is [N] or [B,N], as [B,N]. None is any N."""
    checks.tensor(name, index, checks.INDICES, layout="[...,N]")
    shape = (batch, index.shape[-1] if nodes is None else nodes)
    checks.tensor(name, index, checks.INDICES, shape[1:] if index.ndim == 1 else shape, device)
    return index.expand(shape)


def heads_first(cache: Tensor, layout: str) -> Tensor:
    """A view of `cache` that ends in [heads, slots, D]."""
    if layout not in ("HND", "NHD"):
        raise ValueError(f"layout must be 'HND' or 'NHD', not {layout!r}")
    return cache if layout == "HND" else cache.transpose(-3, -2)


def count_slots(name: str, cache: Tensor, page_table: Tensor | None, batch: int) -> int:
    """The slots that each request has in `cache`, which is laid out heads first."""
    if page_table is None:
        if cache.shape[-4] != batch:
            raise ValueError(
                f"{name} must hold {batch} requests, not {cache.shape[-4]}; "
                "a cache of pages needs page_table"
            )
        return cache.shape[-2]
    checks.tensor("page_table", page_table, checks.INDICES, layout="[B,pages]")
    columns = page_table.shape[1]
    checks.tensor("page_table", page_table, checks.INDICES, (batch, columns), cache.device)
    checks.size(name, "pages", cache.shape[-4], 2**31 - 1)
    checks.size(name, "slots a page", cache.shape[-2], MAX_SLOTS)
    checks.size("page_table", "columns", columns, MAX_SLOTS // cache.shape[-2])
    return columns * cache.shape[-2]
