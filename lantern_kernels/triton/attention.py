"""Tree attention. A program takes some queries of one KV head and one split of its keys.

The heads that share a KV head share a tile of queries, so keys are read once. Lengths are read
on the device and the splits divide what is in use, so one graph serves a growing prefix.
"""

import math
import os

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core import hardware
from . import launch, ticket
from .row import INF, LOG2_E
from .slots import locate, slot_arguments, slot_of


@triton.jit
def _gather(
    base: tensor, strides: tl.tuple, outer: tensor, inner: tensor, columns: tensor, UNIT: constexpr
) -> tensor:
    """The addresses of the rows [outer, inner] of a tensor of three dimensions."""
    rows = (outer * strides[0] + inner * strides[1]) * UNIT
    return base + rows[:, None] + columns.to(tl.int64)[None, :] * strides[2]


@triton.jit
def _tile(
    cache: tensor,
    strides: tl.tuple,
    request: tensor,
    slot: tensor,
    block: tensor,
    keys: tensor,
    columns: tensor,
    UNIT: constexpr,
) -> tensor:
    """The addresses of a `block` of rows from `slot` on. Offsets of 32 bits save registers."""
    cache += (request * strides[0] + slot * strides[1]) * UNIT
    cache += block * (tl.full((), keys.shape[0] * UNIT, tl.int64) * strides[1])
    return cache + ((keys * strides[1] * UNIT)[:, None] + (columns * strides[2])[None, :])


@triton.jit
def _word(words: tensor, index: tensor, count: tensor) -> tensor:
    """Each query's bits for nodes 32 * index and up. Nodes below 0 are the prefix, all visible."""
    loaded = tl.load(words + index, (index >= 0) & (index < count), other=0)
    return tl.where(index < 0, -1, loaded).to(tl.uint32)


@triton.jit
def _related(words: tensor, lowest: tensor, count: tensor) -> tensor:
    """bool [queries,32] from each query's ancestor `words`, for the nodes from `lowest` on."""
    low = _word(words, lowest >> 5, count)
    high = _word(words, (lowest >> 5) + 1, count)
    window = (((high.to(tl.uint64) << 32) | low) >> (lowest & 31).to(tl.uint64)).to(tl.int32)
    return (window[:, None] & (1 << tl.arange(0, 32))[None, :]) != 0


@triton.jit
def _absorb(
    out: tensor, fade: tensor, weights: tensor, cells: tensor, filled: tensor, used: tensor
) -> tensor:
    values = tl.load(cells, filled[:, None] & used[None, :], other=0.0)
    return tl.dot(weights.to(values.dtype), values, out * fade[:, None], input_precision="ieee")


@triton.jit
def _attend(
    state: tl.tuple,
    tile: tensor,
    scale: tensor,
    caches: tl.tuple,
    tree: tl.tuple,
    first: tensor,
    begin: tensor,
    end: tensor,
    KEYS: constexpr,
    WIDTH: constexpr,
    UNIT: constexpr,
    PAGE: constexpr,
) -> tuple:
    """The running softmax, in base 2, over the slots from `first + begin` to `first + end` - 1.

    With no `tree` they are whole blocks of the prefix. If `out` is narrower than `tile`, `more`
    holds the other half of the columns.
    """
    peak, total, out, more, sound = state
    k, k_strides, v, v_strides, table, request = caches
    keys = tl.arange(0, KEYS)
    columns = tl.arange(0, tile.shape[1])
    half = tl.arange(0, out.shape[1])
    lost = tl.zeros_like(keys)
    for block in range(tl.cdiv(end - begin, KEYS)):
        done = begin + block * KEYS
        filled = tl.full((KEYS,), True, tl.int1)
        if tree is not None:
            filled = keys < end - done  # the slots after the tree may hold NaN
        if PAGE:
            page, entry, found = locate(table, first + done + keys, filled, PAGE)
            lost = lost | (filled & ~found).to(tl.int32)
            filled = found
            k_cells = _gather(k, k_strides, page, entry, columns, UNIT)
            v_cells = _gather(v, v_strides, page, entry, half, UNIT)
        else:
            k_cells = _tile(k, k_strides, request, first + begin, block, keys, columns, UNIT)
            v_cells = _tile(v, v_strides, request, first + begin, block, keys, half, UNIT)
        key = tl.load(k_cells, filled[:, None] & (columns < WIDTH)[None, :], other=0.0)
        scores = tl.dot(tile, tl.trans(key), input_precision="ieee") * (scale * LOG2_E)
        if tree is not None:
            words, before, nodes = tree
            scores = tl.where(_related(words, done - before, tl.cdiv(nodes, 32)), scores, -INF)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(peak - higher)
        peak = higher
        total = total * fade + tl.sum(weights, 1)
        out = _absorb(out, fade, weights, v_cells, filled, half < WIDTH)
        if out.shape[1] < tile.shape[1]:
            v_cells += out.shape[1] * v_strides[2]
            more = _absorb(more, fade, weights, v_cells, filled, half < WIDTH - out.shape[1])
    if PAGE:
        sound = sound & (tl.max(lost) == 0)
    return peak, total, out, more, sound


@triton.jit
def _merge(
    partials: tensor, left: tensor, ROWS: constexpr, COLUMNS: constexpr, SPLITS: constexpr
) -> tuple:
    """Sums the splits in a fixed order, whichever finished last."""
    size: constexpr = ROWS * COLUMNS
    rows = tl.arange(0, ROWS)
    cells = tl.arange(0, size)
    peak = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, COLUMNS), tl.float32)
    together: constexpr = SPLITS if SPLITS * size <= 3 * 64 * 64 else 1  # as registers allow
    for split in tl.range(tl.num_programs(1), loop_unroll_factor=together):
        at = partials + split * (size + 2 * ROWS)
        theirs = tl.load(at + size + rows, cache_modifier=".cg")
        mass = tl.load(at + size + ROWS + rows, cache_modifier=".cg")
        part = tl.load(at + cells, cells < left * COLUMNS, other=0.0, cache_modifier=".cg")
        higher = tl.maximum(peak, theirs)
        fade = tl.exp2(peak - higher)
        weight = tl.exp2(theirs - higher)
        peak = higher
        total = total * fade + mass * weight
        out = out * fade[:, None] + part.reshape(ROWS, COLUMNS) * weight[:, None]
    return total, out


@triton.jit(do_not_specialize=["prefix", "start", "slots", "nodes", "page_count", "kv_heads"])
def attention_kernel(
    result: tensor,
    partials: tensor,
    tickets: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    ancestors: tensor,
    ancestor_strides: tl.tuple,
    pages: tensor,
    page_strides: tl.tuple,
    page_count: tensor,
    prefixes: tensor,
    prefix_stride: tensor,
    prefix: tensor,
    starts: tensor,
    start_stride: tensor,
    start: tensor,
    scale: tensor,
    kv_heads: tensor,
    queries: tensor,
    nodes: tensor,
    slots: tensor,
    GROUP: constexpr,
    WIDTH: constexpr,
    UNIT: constexpr,
    PAGE: constexpr,
    SPLITS: constexpr,
    ROWS: constexpr,
    KEYS: constexpr,
    COLUMNS: constexpr,
    HALVED: constexpr,
) -> None:
    """k and v come as [Hkv,B or pages,S,D]. Strides but the last are in UNITs, which tells Triton
    their alignment.
    """
    program = tl.program_id(0)
    split = tl.program_id(1)
    if SPLITS > 1:
        seen = ticket.peek(tickets + program)
    tiles = tl.cdiv(GROUP * queries, ROWS)
    request = (program // tiles // kv_heads).to(tl.int64)
    kv_head = (program // tiles % kv_heads).to(tl.int64)
    rows = tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    top = program % tiles * ROWS
    row = top + rows
    real = row < GROUP * queries
    used = (columns < WIDTH)[None, :]
    head = kv_head * GROUP + row % GROUP
    query = row // GROUP
    node = tl.minimum(nodes - queries + query, nodes - 1)  # a tile may have spare rows
    q += request * q_strides[0] * UNIT
    k = k + kv_head * k_strides[0] * UNIT
    v = v + kv_head * v_strides[0] * UNIT
    table = (pages + request * page_strides[0], page_strides[1], page_count) if PAGE else ()

    root = slot_of(prefixes, prefix_stride, prefix, request)
    fits = (root >= 0) & (root <= slots - nodes)
    root = tl.where(fits, root, 0)
    first = tl.minimum(tl.maximum(slot_of(starts, start_stride, start, request), 0), root + nodes)
    before = tl.where(fits, root - first, 0).to(tl.int32)  # keys in the prefix; may be negative
    count = tl.where(fits, before + nodes, 0)
    # The tree's blocks, which come last, cost about two more than they number.
    blocks = tl.cdiv(count, KEYS)
    begin = tl.minimum((blocks + 2) * split // SPLITS, blocks) * KEYS
    end = tl.minimum(tl.minimum((blocks + 2) * (split + 1) // SPLITS, blocks) * KEYS, count)
    whole = tl.maximum(tl.minimum(before, end) // KEYS * KEYS, begin)

    q_cells = _gather(q, q_strides[1:], head, query.to(tl.int64), columns, UNIT)
    tile = tl.load(q_cells, real[:, None] & used, other=0.0)
    words = ancestors + request * ancestor_strides[0] + node.to(tl.int64) * ancestor_strides[1]

    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite: a split may hold no key that a node sees
    half = tl.zeros((ROWS, COLUMNS // 2 if HALVED else COLUMNS), tl.float32)
    state = peak, tl.zeros_like(peak), half, half, fits
    caches = (k, k_strides[1:], v, v_strides[1:], table, request)
    tree = (words, before, nodes)
    # With no test before a loop, ptxas may make sm_90's products wait for each other.
    if begin < whole:
        state = _attend(
            state, tile, scale, caches, None, first, begin, whole, KEYS, WIDTH, UNIT, PAGE
        )
    if whole < end:
        state = _attend(state, tile, scale, caches, tree, first, whole, end, 32, WIDTH, UNIT, PAGE)
    peak, total, out, more, fits = state
    if HALVED:
        out = tl.join(out, more).permute(0, 2, 1).reshape(ROWS, COLUMNS)
    total = tl.where(fits, total, float("nan"))

    last = split == 0
    left = GROUP * queries - top
    if SPLITS > 1:
        size: constexpr = ROWS * (COLUMNS + 2)
        partials += program.to(tl.int64) * (SPLITS * size)
        cells = tl.arange(0, ROWS * COLUMNS)
        mine = partials + split * size
        tl.store(mine + cells, out.reshape(ROWS * COLUMNS), cells < left * COLUMNS)
        tl.store(mine + ROWS * COLUMNS + rows, peak)
        tl.store(mine + ROWS * COLUMNS + ROWS + rows, total)
        last = ticket.is_last(tickets + program, seen, SPLITS)
        if last:
            total, out = _merge(partials, left, ROWS, COLUMNS, SPLITS)
    if last:
        # Rows are numbered afresh, from a 0 that the compiler cannot see. Otherwise it would hold
        # the first numbers in registers through the loops.
        row = top + tl.program_id(2) + rows
        real = row < GROUP * queries
        node = nodes - queries + row // GROUP
        result += (request * queries * kv_heads + kv_head) * (GROUP * WIDTH)
        offsets = (row // GROUP * (kv_heads * GROUP) + row % GROUP) * WIDTH
        outputs = result + (offsets[:, None] + columns[None, :])
        alone = real & (node < -before)  # a node before `start` sees only itself
        tl.store(outputs, out * (1 / total)[:, None], (real & ~alone)[:, None] & used)
        if before < 0:
            own_page = request + tl.zeros_like(node)
            own_entry = root + node
            readable = alone
            if PAGE:
                own_page, own_entry, readable = locate(table, own_entry, alone, PAGE)
            sources = _gather(v, v_strides[1:], own_page, own_entry, columns, UNIT)
            own = tl.load(sources, (readable & (total == total))[:, None] & used, float("nan"))
            tl.store(outputs, own, alone[:, None] & used)


def _tiling(q: Tensor, columns: int, simple: bool) -> tuple[int, int, int, int]:
    """Queries and keys in a tile, stages and warps. They fit the 99 KB of the smallest GPUs."""
    if q.dtype == torch.float32:
        return (32, 32, 2, 4 if columns <= 64 else 8) if columns <= 128 else (16, 32, 1, 8)
    if columns > 128:
        return 64, 32, 2, 8
    narrow = columns == 128 and not simple  # 64 keys' addresses would not fit the registers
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
    interpreted = q.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and q.dtype == torch.bfloat16:  # the interpreter's bf16 products are wrong
        rest = ancestors, prefix, start, scale, pages
        return tree_attention(q.float(), k.float(), v.float(), *rest).bfloat16()
    batch, heads, queries, width = q.shape
    kv_heads = k.shape[1]
    slots = k.shape[2]
    nodes = ancestors.shape[1]
    page = 0
    if pages is None:
        k, v = (x if max(x.stride()[2:]) < 2**22 else x.contiguous() for x in (k, v))  # see _tile
    else:
        page = slots
        slots = slots * pages.shape[1]
    group = heads // kv_heads
    columns = max(16, triton.next_power_of_2(width))
    strides = [q.stride(), *((x.stride(1), x.stride(0), *x.stride()[2:]) for x in (k, v))]
    unit = math.gcd(8, *(step for steps in strides for step in steps[:3]))
    strides = [(a // unit, b // unit, c // unit, last) for a, b, c, last in strides]
    rows, keys, stages, warps = _tiling(q, columns, simple=unit == 8 and pages is None)
    if pages is not None:
        stages = 2 * stages - 1  # half of them fetch the page numbers
    rows = min(rows, max(16, triton.next_power_of_2(group * queries)))
    # Before sm_90, Triton gives each warp all rows of a result that is wider than it is high, and
    # the warps must then exchange every score. Two square halves keep each row in one warp.
    halved = (rows, columns) == (64, 128) and launch.capability(q.device) != 90
    programs = batch * kv_heads * triton.cdiv(group * queries, rows)
    longest = slots if isinstance(prefix, Tensor) else prefix + nodes
    splits = hardware.key_splits(programs, longest, q.device)

    result = q.new_empty((batch, queries, heads, width))
    partials = tickets = None
    if splits > 1:
        partials = q.new_empty(programs * splits * rows * (columns + 2), dtype=torch.float32)
        tickets = q.new_empty(programs, dtype=torch.int64)
    ancestors = ancestors if ancestors.stride(2) == 1 else ancestors.contiguous()
    with launch.on_device(q):
        attention_kernel[programs, splits](
            result,
            partials,
            tickets,
            q,
            k,
            v,
            *strides,
            ancestors,
            ancestors.stride()[:2],
            *launch.strided(pages, 2),
            k.shape[0],
            *slot_arguments(prefix),
            *slot_arguments(start),
            scale,
            kv_heads,
            queries,
            nodes,
            slots,
            group,
            width,
            unit,
            page,
            splits,
            rows,
            keys,
            columns,
            halved,
            num_warps=warps,
            num_stages=stages,
            maxnreg=255,  # or ptxas saves registers by working out addresses again in every block
        )
    return result
