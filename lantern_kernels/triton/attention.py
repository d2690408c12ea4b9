"""Tree attention. A program takes some queries of one KV head and one split of its keys.

The heads that share a KV head share a tile of queries, so keys are read once. Lengths are read
on the device and the splits divide what is in use, so one graph serves a growing prefix.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .. import backends
from . import launch, ticket
from .row import INF, LOG2_E


@triton.jit
def _tiles(
    cache: tensor, strides: tl.tuple, request: tensor, head: tensor, first: tensor,
    keys: tensor, columns: tensor, UNIT: constexpr,
) -> tuple:  # fmt: skip
    """The first tile's address, the step to the next, and 32-bit offsets, which save registers."""
    cache += (request * strides[0] + head * strides[1] + first * strides[2]) * UNIT
    step = tl.full((), keys.shape[0] * UNIT, tl.int64) * strides[2]
    return cache, step, (keys * strides[2] * UNIT)[:, None] + (columns * strides[3])[None, :]


@triton.jit
def _absorb(scores: tensor, values: tensor, peak: tensor, total: tensor, out: tensor) -> tuple:
    """One step of the running softmax, in base 2."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    out = tl.dot(weights.to(values.dtype), values, out * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), out


@triton.jit
def _related(words: tensor, node: tensor, lowest: tensor, count: tensor) -> tensor:
    """bool [queries,keys] from each query's ancestor `words`. Keys span few words: load those."""
    bits = tl.zeros((words.shape[0], node.shape[0]), tl.int32)
    for offset in tl.static_range(node.shape[0] // 32 + 1):
        word = (tl.maximum(lowest, 0) >> 5) + offset
        loaded = tl.load(words + word, word < count, other=0)
        bits = tl.where((node >> 5 == word)[None, :], loaded[:, None], bits)
    return (node < 0)[None, :] | (((bits >> (node & 31)[None, :]) & 1) != 0)


@triton.jit
def _merge(partials: tensor, cells: tensor, rows: tensor, real: tensor, SPLITS: constexpr) -> tuple:
    """Sums the splits in a fixed order, whichever finished last."""
    size: constexpr = cells.shape[0] * cells.shape[1]
    peak = tl.full(rows.shape, -1e30, tl.float32)
    total, out = tl.zeros(rows.shape, tl.float32), tl.zeros(cells.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        at = partials + split * (size + 2 * rows.shape[0])
        theirs = tl.load(at + size + rows, real, other=0.0, cache_modifier=".cg")
        mass = tl.load(at + size + rows.shape[0] + rows, real, other=1.0, cache_modifier=".cg")
        part = tl.load(at + cells, real[:, None], other=0.0, cache_modifier=".cg")
        higher = tl.maximum(peak, theirs)
        fade, weight = tl.exp2(peak - higher), tl.exp2(theirs - higher)
        peak, total = higher, total * fade + mass * weight
        out = out * fade[:, None] + part * weight[:, None]
    return total, out


@triton.jit(do_not_specialize=["prefix", "start", "slots", "nodes"])
def attention_kernel(
    result: tensor, partials: tensor, tickets: tensor,
    q: tensor, q_strides: tl.tuple, k: tensor, k_strides: tl.tuple, v: tensor, v_strides: tl.tuple,
    ancestors: tensor, ancestor_strides: tl.tuple,
    prefixes: tensor, prefix_stride: tensor, prefix: tensor, starts: tensor,
    start_stride: tensor, start: tensor,
    scale: tensor, kv_heads: tensor, queries: tensor, nodes: tensor, slots: tensor,
    GROUP: constexpr, WIDTH: constexpr, UNIT: constexpr, SPLITS: constexpr,
    ROWS: constexpr, KEYS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """The first three of k's and v's strides are in UNITs, which tells Triton their alignment."""
    program, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if SPLITS > 1:
        seen = ticket.peek(tickets + program)
    tiles = tl.cdiv(GROUP * queries, ROWS)
    request, kv_head = program // tiles // kv_heads, program // tiles % kv_heads
    rows, keys, columns = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, COLUMNS)
    row = (program % tiles).to(tl.int32) * ROWS + rows
    real, used = row < GROUP * queries, (columns < WIDTH)[None, :]
    head, query = kv_head * GROUP + row // queries, (row % queries).to(tl.int64)

    root, first = tl.full((), prefix, tl.int64), tl.full((), start, tl.int64)
    if prefixes is not None:
        root = tl.load(prefixes + request * prefix_stride).to(tl.int64)
    if starts is not None:
        first = tl.load(starts + request * start_stride).to(tl.int64)
    fits = (root >= 0) & (root <= slots - nodes)
    first = tl.where(fits, tl.minimum(tl.maximum(first, 0), root), 0)
    before = tl.where(fits, root - first, 0).to(tl.int32)  # keys in the prefix
    blocks = tl.where(fits, tl.cdiv(before + nodes, KEYS), 0)
    begin, end = blocks * split // SPLITS, blocks * (split + 1) // SPLITS
    whole = tl.minimum(tl.maximum(before // KEYS, begin), end)

    q += request * q_strides[0] + (head * q_strides[1] + query * q_strides[2])[:, None]
    tile = tl.load(
        q + columns.to(tl.int64)[None, :] * q_strides[3], real[:, None] & used, other=0.0
    )
    k, k_step, k_cells = _tiles(k, k_strides, request, kv_head, first, keys, columns, UNIT)
    v, v_step, v_cells = _tiles(v, v_strides, request, kv_head, first, keys, columns, UNIT)

    rate = scale * LOG2_E
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite: a split may hold no key that a node sees
    total, out = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(begin, whole):
        key = tl.load(k + block * k_step + k_cells, used, other=0.0)
        scores = tl.dot(tile, tl.trans(key), input_precision="ieee") * rate
        value = tl.load(v + block * v_step + v_cells, used, other=0.0)
        peak, total, out = _absorb(scores, value, peak, total, out)
    words = ancestors + request * ancestor_strides[0]
    words += (nodes - queries + query) * ancestor_strides[1]
    for block in tl.range(whole, end, num_stages=1):
        lowest = block * KEYS - before
        filled = used & (lowest + keys < nodes)[:, None]  # the slots after the tree may hold NaN
        key = tl.load(k + block * k_step + k_cells, filled, other=0.0)
        value = tl.load(v + block * v_step + v_cells, filled, other=0.0)
        scores = tl.dot(tile, tl.trans(key), input_precision="ieee") * rate
        scores = tl.where(_related(words, lowest + keys, lowest, tl.cdiv(nodes, 32)), scores, -INF)
        peak, total, out = _absorb(scores, value, peak, total, out)

    last = split == 0
    if SPLITS > 1:
        size: constexpr = ROWS * (COLUMNS + 2)
        partials += program * (SPLITS * size)
        cells, mine = rows[:, None] * COLUMNS + columns[None, :], partials + split * size
        tl.store(mine + cells, out, real[:, None])
        tl.store(mine + ROWS * COLUMNS + rows, peak, real)
        tl.store(mine + ROWS * COLUMNS + ROWS + rows, total, real)
        last = ticket.is_last(tickets + program, seen, SPLITS)
        if last:
            total, out = _merge(partials, cells, rows, real, SPLITS)
    if last:
        place = ((request * queries + query) * (kv_heads * GROUP) + head) * WIDTH
        out = tl.where(fits, out / total[:, None], float("nan"))
        tl.store(result + place[:, None] + columns[None, :], out, real[:, None] & used)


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
    if q.is_cpu and q.dtype == torch.bfloat16:  # the interpreter's bf16 products are wrong
        rest = ancestors, prefixes, prefix, starts, start, scale
        return tree_attention(q.float(), k.float(), v.float(), *rest).bfloat16()
    batch, heads, queries, width = q.shape
    kv_heads, slots, nodes = k.shape[1], k.shape[2], ancestors.shape[1]
    group, columns = heads // kv_heads, max(16, triton.next_power_of_2(width))
    # The tiles fit the 99 KB of shared memory that the smallest supported GPUs have.
    rows, keys, stages = (64, 64, 3) if columns <= 128 else (64, 32, 2)
    if q.dtype == torch.float32:
        rows, keys, stages = (32, 32, 2) if columns <= 128 else (16, 32, 1)
    rows = min(rows, max(16, triton.next_power_of_2(group * queries)))
    programs = batch * kv_heads * triton.cdiv(group * queries, rows)
    longest = slots if prefixes is not None else prefix + nodes
    idle = backends.multiprocessors(q.device) // max(programs, 1)
    splits = max(1, min(idle, triton.cdiv(longest, 256), 8))

    result = q.new_empty((batch, queries, heads, width))
    partials = tickets = None
    if splits > 1:
        partials = q.new_empty(programs * splits * rows * (columns + 2), dtype=torch.float32)
        tickets = q.new_empty(programs, dtype=torch.int64)
    k, v = (x if max(x.stride()[2:]) < 2**22 else x.contiguous() for x in (k, v))  # see _tiles
    unit = math.gcd(8, *k.stride()[:3], *v.stride()[:3])
    k_strides, v_strides = ((*(s // unit for s in x.stride()[:3]), x.stride(3)) for x in (k, v))
    ancestors = ancestors if ancestors.stride(2) == 1 else ancestors.contiguous()
    with launch.on_device(q):
        attention_kernel[programs, splits](
            result, partials, tickets, q, q.stride(), k, k_strides, v, v_strides,
            ancestors, ancestors.stride()[:2],
            prefixes, 0 if prefixes is None else prefixes.stride(0), prefix,
            starts, 0 if starts is None else starts.stride(0), start,
            scale, kv_heads, queries, nodes, slots,
            group, width, unit, splits, rows, keys, columns,
            num_warps=4 if columns * q.element_size() <= 256 else 8, num_stages=stages,
        )  # fmt: skip
    return result
