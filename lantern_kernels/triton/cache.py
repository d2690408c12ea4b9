"""Cache compaction, a program for some columns of one request's head."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch
from .slots import locate, slot_arguments, slot_of


@triton.jit(do_not_specialize=["prefix", "page_count", "count"])
def compact_kernel(
    cache: tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    nodes: tensor,
    node_strides: tl.tuple,
    count: tensor,
    pages: tensor,
    page_strides: tl.tuple,
    page_count: tensor,
    prefixes: tensor,
    prefix_stride: tensor,
    prefix: tensor,
    DIMS: constexpr,
    PAGE: constexpr,
    NODES: constexpr,
    COLUMNS: constexpr,
) -> None:
    """`sizes` is [...,B,H,S,D], whether or not the cache has pages in place of B and S."""
    rest = tl.program_id(0).to(tl.int64)
    request = rest // sizes[DIMS - 3] % sizes[DIMS - 4]
    for dim in tl.static_range(DIMS - 3, -1, -1):
        if not PAGE or dim != DIMS - 4:
            cache += rest % sizes[dim] * strides[dim]
        rest = rest // sizes[dim]
    root = slot_of(prefixes, prefix_stride, prefix, request)

    index = tl.arange(0, NODES).to(tl.int64)
    at = nodes + request * node_strides[0] + index * node_strides[1]
    node = tl.load(at, index < count, other=-1)
    room = sizes[DIMS - 2] - root
    moves = (root >= 0) & (node >= 0) & (node < room) & (index < room) & (node != index)
    if PAGE:
        table = pages + request * page_strides[0], page_strides[1], page_count
        page, entry, moves = locate(table, root + node, moves, PAGE)
        source = page * strides[DIMS - 4] + entry * strides[DIMS - 2]
        page, entry, moves = locate(table, root + index, moves, PAGE)
        target = page * strides[DIMS - 4] + entry * strides[DIMS - 2]
    else:
        source = (root + node) * strides[DIMS - 2]
        target = (root + index) * strides[DIMS - 2]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cache += columns.to(tl.int64)[None, :] * strides[DIMS - 1]
    wanted = moves[:, None] & (columns < sizes[DIMS - 1])[None, :]
    moved = tl.load(cache + source[:, None], wanted)
    tl.debug_barrier()  # every source is read before any slot is overwritten
    tl.store(cache + target[:, None], moved, wanted)


def compact_cache(cache: Tensor, nodes: Tensor, prefix: int | Tensor, pages: Tensor | None) -> None:
    if cache.numel() == 0 or nodes.numel() == 0:
        return
    batch, count = nodes.shape
    *layers, page_count, heads, slots, width = cache.shape
    page, slots = (0, slots) if pages is None else (slots, slots * pages.shape[1])
    size = triton.next_power_of_2(count)
    columns = min(triton.next_power_of_2(width), 4096 // size)
    with launch.on_device(cache):
        compact_kernel[math.prod(layers) * batch * heads, triton.cdiv(width, columns)](
            cache,
            (*layers, batch, heads, slots, width),
            cache.stride(),
            nodes,
            nodes.stride(),
            count,
            *launch.strided(pages, 2),
            page_count,
            *slot_arguments(prefix),
            cache.ndim,
            page,
            size,
            columns,
        )
