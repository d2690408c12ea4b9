"""Launches csrc/cuda/attention.cu."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core import hardware
from . import extension
from .arguments import view

_TILE_ROWS = 64
_MOST_SLOTS = 2**30


def _heads(x: Tensor) -> tuple[Any, ...]:
    """With the longest run of elements, up to 16 bytes, that one aligned copy can move."""
    address = x.data_ptr()
    strides = x.stride()
    run = math.gcd(8, address // 2, x.shape[3], *strides[:3])
    return address, strides, run if run >= 4 and strides[3] == 1 else 1


def _slot(value: int | Tensor) -> tuple[Any, int]:
    return (view(value), 0) if isinstance(value, Tensor) else (None, value)


def _check(q: Tensor, slots: int) -> None:
    if q.dtype == torch.float32:
        problem = "its tensor cores take fp16 and bf16, not fp32"
    elif q.shape[3] > 128:
        problem = f"it takes heads of up to 128 columns, not {q.shape[3]}"
    elif slots > _MOST_SLOTS:
        problem = f"it takes caches of up to {_MOST_SLOTS:,} slots, not {slots:,}"
    else:
        return
    raise NotImplementedError(f"{problem}; pass backend='auto' or 'triton'")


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
    batch, heads, queries, width = q.shape
    page_count, kv_heads, page_size, _ = k.shape
    slots = page_size if pages is None else page_size * pages.shape[1]
    _check(q, slots)
    nodes = ancestors.shape[1]
    group = heads // kv_heads
    query_tiles = batch * kv_heads * math.ceil(group * queries / _TILE_ROWS)
    longest = slots if isinstance(prefix, Tensor) else prefix + nodes
    splits = hardware.key_splits(query_tiles, longest, q.device)

    out = q.new_empty((batch, queries, heads, width + width % 2))  # the kernel writes pairs
    scratch = 0, 0
    if splits > 1:
        floats = _TILE_ROWS * ((64 if width <= 64 else 128) + 8)
        tickets = q.new_empty(query_tiles, dtype=torch.int64)
        partials = q.new_empty(query_tiles * splits * floats, dtype=torch.float32)
        scratch = tickets.data_ptr(), partials.data_ptr()
    ancestors = ancestors if ancestors.stride(2) == 1 else ancestors.contiguous()
    extension.module().tree_attention(
        (_heads(q), _heads(k), _heads(v)),
        view(ancestors),
        (view(pages), page_count, page_size),
        _slot(prefix),
        _slot(start),
        q.dtype == torch.float16,
        (batch, kv_heads, group, queries, nodes, slots, width, splits),
        scale,
        out.data_ptr(),
        *scratch,
        extension.place(q),
    )
    return out[..., :width].contiguous() if width % 2 else out
