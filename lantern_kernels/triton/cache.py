"""Cache compaction, a program for some columns of one head."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch


@triton.jit(do_not_specialize=["prefix"])
def compact_kernel(
    cache: tensor, sizes: tl.tuple, strides: tl.tuple, nodes: tensor,
    node_strides: tl.tuple, count: tensor,
    prefixes: tensor, prefix_stride: tensor, prefix: tensor,
    DIMS: constexpr, NODES: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    rest = tl.program_id(0).to(tl.int64)
    request = rest // sizes[DIMS - 3] % sizes[DIMS - 4]
    for dim in tl.static_range(DIMS - 3, -1, -1):
        cache += rest % sizes[dim] * strides[dim]
        rest = rest // sizes[dim]
    root = tl.full((), prefix, tl.int64)
    if prefixes is not None:
        root = tl.load(prefixes + request * prefix_stride).to(tl.int64)

    entry = tl.arange(0, NODES).to(tl.int64)
    at = nodes + request * node_strides[0] + entry * node_strides[1]
    node = tl.load(at, entry < count, other=-1)
    room = sizes[DIMS - 2] - root
    moves = (root >= 0) & (node >= 0) & (node < room) & (entry < room) & (node != entry)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cache += columns.to(tl.int64)[None, :] * strides[DIMS - 1]
    wanted = moves[:, None] & (columns < sizes[DIMS - 1])[None, :]
    moved = tl.load(cache + (root + node)[:, None] * strides[DIMS - 2], wanted)
    tl.debug_barrier()  # every source is read before any slot is overwritten
    tl.store(cache + (root + entry)[:, None] * strides[DIMS - 2], moved, wanted)


def compact_cache(cache: Tensor, nodes: Tensor, prefixes: Tensor | None, prefix: int) -> None:
    if cache.numel() == 0:
        return
    count, width = nodes.shape[1], cache.shape[-1]
    size = triton.next_power_of_2(count)
    columns = min(triton.next_power_of_2(width), 4096 // size)
    with launch.on_device(cache):
        compact_kernel[math.prod(cache.shape[:-2]), triton.cdiv(width, columns)](
            cache, tuple(cache.shape), cache.stride(), nodes, nodes.stride(), count,
            prefixes, 0 if prefixes is None else prefixes.stride(0), prefix,
            cache.ndim, size, columns,
        )  # fmt: skip
