"""Tree attention. A program takes some queries of one KV head and one split of its keys.

The heads that share a KV head share a tile of queries, so keys are read once. Lengths are read
on the device and the splits divide what is in use, so one graph serves a growing prefix.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .. import backends
from . import launch, ticket
from .row import INF, LOG2_E
from .slots import locate, slot_arguments, slot_of

_MOST_SPLITS = 8


@triton.jit
def _gather(
    cache: tensor, strides: tl.tuple, page: tensor, entry: tensor, columns: tensor, UNIT: constexpr
) -> tensor:
    """The addresses of one head's rows, each in a page of its own."""
    rows = (page * strides[0] + entry * strides[2]) * UNIT
    return cache + rows[:, None] + columns.to(tl.int64)[None, :] * strides[3]


@triton.jit
def _tile(
    cache: tensor, strides: tl.tuple, request: tensor, slot: tensor, keys: tensor,
    columns: tensor, UNIT: constexpr,
) -> tensor:  # fmt: skip
    """The addresses of one head's rows from `slot` on. Offsets of 32 bits save registers."""
    cache += (request * strides[0] + slot * strides[2]) * UNIT
    return cache + ((keys * strides[2] * UNIT)[:, None] + (columns * strides[3])[None, :])


@triton.jit
def _word(words: tensor, index: tensor, count: tensor) -> tensor:
    """Each query's bits for nodes 32 * index and up. Nodes below 0 are the prefix, all visible."""
    loaded = tl.load(words + index, (index >= 0) & (index < count), other=0)
    return tl.where(index < 0, -1, loaded).to(tl.uint32)


@triton.jit
def _related(words: tensor, lowest: tensor, count: tensor, KEYS: constexpr) -> tensor:
    """bool [queries,KEYS] from each query's ancestor `words`, for the nodes from `lowest` on."""
    keys = tl.arange(0, KEYS)[None, :]
    bits = tl.zeros((words.shape[0], KEYS), tl.uint32)
    low = _word(words, lowest >> 5, count)
    for part in tl.static_range(KEYS // 32):
        high = _word(words, (lowest >> 5) + part + 1, count)
        window = ((high.to(tl.uint64) << 32) | low) >> (lowest & 31).to(tl.uint64)
        bits, low = tl.where(keys // 32 == part, window.to(tl.uint32)[:, None], bits), high
    return (bits & (1 << (keys % 32)).to(tl.uint32)) != 0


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


@triton.jit(do_not_specialize=["prefix", "start", "slots", "nodes", "page_count", "kv_heads"])
def attention_kernel(
    result: tensor, partials: tensor, tickets: tensor,
    q: tensor, q_strides: tl.tuple, k: tensor, k_strides: tl.tuple, v: tensor, v_strides: tl.tuple,
    ancestors: tensor, ancestor_strides: tl.tuple,
    pages: tensor, page_strides: tl.tuple, page_count: tensor,
    prefixes: tensor, prefix_stride: tensor, prefix: tensor,
    starts: tensor, start_stride: tensor, start: tensor,
    scale: tensor, kv_heads: tensor, queries: tensor, nodes: tensor, slots: tensor,
    GROUP: constexpr, WIDTH: constexpr, UNIT: constexpr, PAGE: constexpr, SPLITS: constexpr,
    ROWS: constexpr, KEYS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """The first three of k's and v's strides are in UNITs, which tells Triton their alignment."""
    program, split = tl.program_id(0), tl.program_id(1)
    if SPLITS > 1:
        seen = ticket.peek(tickets + program)
    tiles = tl.cdiv(GROUP * queries, ROWS)
    request = (program // tiles // kv_heads).to(tl.int64)
    kv_head = (program // tiles % kv_heads).to(tl.int64)
    rows, keys, columns = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, COLUMNS)
    row = program % tiles * ROWS + rows
    real, used = row < GROUP * queries, (columns < WIDTH)[None, :]
    head, query = kv_head * GROUP + row // queries, row % queries
    node = nodes - queries + query
    k, v = k + kv_head * k_strides[1] * UNIT, v + kv_head * v_strides[1] * UNIT
    if PAGE:
        table = pages + request * page_strides[0], page_strides[1], page_count

    root = slot_of(prefixes, prefix_stride, prefix, request)
    fits = (root >= 0) & (root <= slots - nodes)
    root = tl.where(fits, root, 0)
    first = tl.minimum(tl.maximum(slot_of(starts, start_stride, start, request), 0), root + nodes)
    before = tl.where(fits, root - first, 0).to(tl.int32)  # keys in the prefix; may be negative
    count = tl.where(fits, before + nodes, 0)
    # The last split, which has the tree to mask, never gets more than another.
    blocks = tl.cdiv(count, KEYS)
    begin, end = tl.cdiv(blocks * split, SPLITS), tl.cdiv(blocks * (split + 1), SPLITS)

    q += request * q_strides[0] + (head * q_strides[1] + query.to(tl.int64) * q_strides[2])[:, None]
    q += columns.to(tl.int64)[None, :] * q_strides[3]
    tile = tl.load(q, real[:, None] & used, other=0.0)
    words = ancestors + request * ancestor_strides[0] + node.to(tl.int64) * ancestor_strides[1]

    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite: a split may hold no key that a node sees
    total, out = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    lost = tl.zeros((KEYS,), tl.int32)
    for block in range(begin, end):
        slot = first + block * KEYS
        filled = keys < count - block * KEYS  # the slots after the tree may hold NaN
        if PAGE:
            page, entry, found = locate(table, slot + keys, filled, PAGE)
            lost, filled = lost | (filled & ~found).to(tl.int32), found
            k_cells = _gather(k, k_strides, page, entry, columns, UNIT)
            v_cells = _gather(v, v_strides, page, entry, columns, UNIT)
        else:
            k_cells = _tile(k, k_strides, request, slot, keys, columns, UNIT)
            v_cells = _tile(v, v_strides, request, slot, keys, columns, UNIT)
        key = tl.load(k_cells, filled[:, None] & used, other=0.0)
        value = tl.load(v_cells, filled[:, None] & used, other=0.0)
        scores = tl.dot(tile, tl.trans(key), input_precision="ieee") * (scale * LOG2_E)
        if (block + 1) * KEYS > before:
            related = _related(words, block * KEYS - before, tl.cdiv(nodes, 32), KEYS)
            scores = tl.where(related, scores, -INF)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        out = tl.dot(weights.to(value.dtype), value, out * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)
    if PAGE:
        fits = fits & (tl.max(lost) == 0)
    total = tl.where(fits, total, float("nan"))

    last = split == 0
    if SPLITS > 1:
        size: constexpr = ROWS * (COLUMNS + 2)
        partials += program.to(tl.int64) * (SPLITS * size)
        cells, mine = rows[:, None] * COLUMNS + columns[None, :], partials + split * size
        tl.store(mine + cells, out, real[:, None])
        tl.store(mine + ROWS * COLUMNS + rows, peak, real)
        tl.store(mine + ROWS * COLUMNS + ROWS + rows, total, real)
        last = ticket.is_last(tickets + program, seen, SPLITS)
        if last:
            total, out = _merge(partials, cells, rows, real, SPLITS)
    if last:
        place = ((request * queries + query) * (kv_heads * GROUP) + head) * WIDTH
        outputs = result + place[:, None] + columns[None, :]
        alone = real & (node < -before)  # a node before `start` sees only itself
        tl.store(outputs, out * (1 / total)[:, None], (real & ~alone)[:, None] & used)
        if before < 0:
            own_page, own_entry, readable = request + tl.zeros_like(node), root + node, alone
            if PAGE:
                own_page, own_entry, readable = locate(table, own_entry, alone, PAGE)
            sources = _gather(v, v_strides, own_page, own_entry, columns, UNIT)
            own = tl.load(sources, (readable & (total == total))[:, None] & used, float("nan"))
            tl.store(outputs, own, alone[:, None] & used)


@functools.cache
def _splits(programs: int, multiprocessors: int, lengths: int) -> int:
    """The split of `lengths` times 256 keys that leaves the busiest multiprocessor least to do."""

    def cost(splits: int) -> float:  # starting and merging a split costs about 128 keys
        return triton.cdiv(programs * splits, multiprocessors) * (lengths / splits + 0.5)

    return min(range(1, min(lengths, _MOST_SPLITS) + 1), key=cost, default=1)


def _tiling(q: Tensor, columns: int) -> tuple[int, int, int, int]:
    """Queries and keys in a tile, stages and warps. They fit the 99 KB of the smallest GPUs."""
    if q.dtype == torch.float32:
        return (32, 32, 2, 4 if columns <= 64 else 8) if columns <= 128 else (16, 32, 1, 8)
    if columns > 128:
        return 64, 32, 2, 8
    # Before sm_90 a product's operands pass through registers, and 64 wide keys would spill.
    narrow = columns == 128 and launch.capability(q.device) != 90
    return (64, 32, 4, 4) if narrow else (64, 64, 3, 4)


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
    if q.is_cpu and q.dtype == torch.bfloat16:  # the interpreter's bf16 products are wrong
        rest = ancestors, prefix, start, scale, pages
        return tree_attention(q.float(), k.float(), v.float(), *rest).bfloat16()
    batch, heads, queries, width = q.shape
    kv_heads, slots, nodes, page = k.shape[1], k.shape[2], ancestors.shape[1], 0
    if pages is None:
        k, v = (x if max(x.stride()[2:]) < 2**22 else x.contiguous() for x in (k, v))  # see _tile
    else:
        page, slots = slots, slots * pages.shape[1]
    group, columns = heads // kv_heads, max(16, triton.next_power_of_2(width))
    rows, keys, stages, warps = _tiling(q, columns)
    rows = min(rows, max(16, triton.next_power_of_2(group * queries)))
    programs = batch * kv_heads * triton.cdiv(group * queries, rows)
    longest = slots if isinstance(prefix, Tensor) else prefix + nodes
    splits = _splits(programs, backends.multiprocessors(q.device), triton.cdiv(longest, 256))

    result = q.new_empty((batch, queries, heads, width))
    partials = tickets = None
    if splits > 1:
        partials = q.new_empty(programs * splits * rows * (columns + 2), dtype=torch.float32)
        tickets = q.new_empty(programs, dtype=torch.int64)
    unit = math.gcd(8, *k.stride()[:3], *v.stride()[:3])
    k_strides, v_strides = ((*(s // unit for s in x.stride()[:3]), x.stride(3)) for x in (k, v))
    ancestors = ancestors if ancestors.stride(2) == 1 else ancestors.contiguous()
    with launch.on_device(q):
        attention_kernel[programs, splits](
            result, partials, tickets, q, q.stride(), k, k_strides, v, v_strides,
            ancestors, ancestors.stride()[:2], *launch.strided(pages, 2), k.shape[0],
            *slot_arguments(prefix), *slot_arguments(start),
            scale, kv_heads, queries, nodes, slots,
            group, width, unit, page, splits, rows, keys, columns,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
    return result
