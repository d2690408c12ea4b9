"""The operations of reference/recall.py, a program a request."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..reference import recall
from ..reference.recall import Memory, empty_tree
from . import launch
from .row import INF

_CHOICES, _KEY, _NONE = constexpr(recall.CHOICES), constexpr(recall.KEY), constexpr(recall.NONE)
_WEIGHTS, _WORST, _DISTRUST = map(constexpr, (recall.WEIGHTS, recall.WORST, recall.DISTRUST))
_UNIT, _COPY_COST, _MOST_COST = map(constexpr, (recall.UNIT, recall.COPY_COST, recall.MOST_COST))


@triton.jit
def _pick(values: tensor, chosen: tensor) -> tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def _committed(image: tensor, stride: tensor, position: tensor, count: tensor) -> tensor:
    inside = (position >= 0) & (position < count)
    return tl.load(image + position.to(tl.int64) * stride, inside, other=-1).to(tl.int32)


@triton.jit
def _trust(mismatch: tensor) -> tensor:
    return 1 - tl.minimum(mismatch, _WORST).to(tl.float32) / _DISTRUST


@triton.jit
def _recalled(choices: tensor, scores: tensor, found: tensor) -> tuple:
    """The tokens and costs of the children that an entry offers."""
    at, mismatch = (found & 1023) * _CHOICES, found >> 18
    tokens = tl.load(choices + at + tl.arange(0, _CHOICES))
    gaps = tl.load(scores + at) - tl.load(scores + at + tl.arange(0, _CHOICES))
    gaps = tl.where(tokens >= 0, gaps / (0.2 + tl.sqrt(mismatch.to(tl.float32) / _WEIGHTS[0])), INF)
    costs = _UNIT * (gaps + tl.log(tl.sum(tl.exp(-gaps)) / _trust(mismatch)))
    return tokens, tl.where(costs < _MOST_COST, tl.maximum(costs, 0.0), _MOST_COST).to(tl.int32)


@triton.jit(do_not_specialize=["batch", "length", "row", "nodes", "spine"])
def grow_tree_kernel(
    fields: tensor, trust: tensor, keys: tensor, choices: tensor, scores: tensor,
    image: tensor, image_strides: tl.tuple, counts: tensor, count_stride: tensor,
    forced: tensor, forced_strides: tl.tuple,
    batch: tensor, length: tensor, row: tensor, nodes: tensor, spine: tensor,
    ENTRIES: constexpr, ENTRY_BLOCK: constexpr, NODE_BLOCK: constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    fields, trust, plane = fields + request * nodes, trust + request * nodes, batch * nodes
    choices, scores = choices + request * ENTRIES * _CHOICES, scores + request * ENTRIES * _CHOICES
    image, step = image + request * image_strides[0], image_strides[1]
    count = tl.minimum(tl.maximum(tl.load(counts + request * count_stride), 1), length).to(tl.int32)

    # The loop is one long chain of results, so all that it compares stays in registers.
    entry, index, rank = tl.arange(0, ENTRY_BLOCK), tl.arange(0, NODE_BLOCK), tl.arange(0, _CHOICES)
    held: tl.tuple = ()
    for field in tl.static_range(_KEY):
        at = keys + (request * _KEY + field) * ENTRIES + entry
        held += (tl.load(at, entry < ENTRIES, other=-1),)
    standing = ((held[_KEY - 1] & 0xFFFF) << 10) + entry
    cells = index[:, None] * _CHOICES + rank[None, :]
    frontier, offered = tl.full(cells.shape, _NONE, tl.int32), tl.zeros_like(cells)
    # What a node passes to its children: its token, the one before, and depth << 11 | source.
    tokens, lefts, heritage = index * 0 - 1, index * 0, index * 0

    token, two_left = (
        _committed(image, step, count - 1, count),
        _committed(image, step, count - 2, count),
    )
    three_left = _committed(image, step, count - 3, count)
    best, parent, passed = count * 0, count * 0 - 1, count * 0 + ENTRIES
    for node in range(nodes):
        live, depth, source = best < _NONE, passed >> 11, passed & 2047
        position = count + depth
        tokens = tl.where((index == node) & live, token, tokens)
        key: tl.tuple = (position, token, two_left, three_left)
        for i in tl.static_range(3):  # the spine stands in for any drafts in the row above
            up = position - row + 1 - i
            drafted = _pick(tokens, index == up - count + 1)
            key += (tl.where(up < count, _committed(image, step, up, count), drafted),)
        ranks = standing
        for field in tl.static_range(1, _KEY - 1):
            ranks += tl.where(held[field] != key[field], _WEIGHTS[field - 1] << 18, 0)
        ranks = tl.where(held[0] == position, ranks, _NONE)
        found, true = tl.min(ranks), tl.min(tl.where(entry < ENTRIES // 4 * 3, ranks, _NONE))

        mismatch = tl.minimum(true >> 18, _WORST)
        results = key + ((mismatch * 5 >> 3 << 8) + depth, parent, source, true & 1023)
        for field in tl.static_range(_KEY + 3):
            padding = -1 if field <= _KEY else 0
            tl.store(fields + field * plane + node, tl.where(live, results[field], padding))
        tl.store(trust + node, tl.where(live & (true < _NONE), _trust(mismatch), 0.0))

        children, costs = _recalled(choices, scores, found)
        only = tl.where(rank == 0, tl.where(key[5] >= 0, key[5], token), -1)
        children = tl.where(found < _NONE, children, only)
        costs = tl.where(found < _NONE, costs, _COPY_COST)
        if forced is not None:
            must = tl.load(forced + position * forced_strides[0], position < length, other=-1)
            children = tl.where(must < 0, children, tl.where(rank == 0, must.to(tl.int32), -1))
            costs = tl.where(must < 0, costs, 0)
        offers = ((tl.where(live, best >> 11, 0) + costs) << 11) + node * _CHOICES + rank
        offers = tl.where(live & (children >= 0) & (position < length - 1), offers, _NONE)
        frontier = tl.where(index[:, None] == node, offers[None, :], frontier)
        offered = tl.where(index[:, None] == node, children[None, :], offered)
        lefts = tl.where(index == node, two_left, lefts)
        passed = ((depth + 1) << 11) + tl.where(found < _NONE, found & 1023, source)
        heritage = tl.where(index == node, passed, heritage)

        # The next node. The spine's cell wins by a sign bit, which the mask takes off again.
        favoured = (cells == node * _CHOICES) & (node < spine) & (frontier < _NONE)
        best = tl.min(tl.where(favoured, frontier | -(2**31), frontier)) & (2**31 - 1)
        taken, parent = cells == (best & 2047), (best & 2047) // _CHOICES
        frontier, token = tl.where(taken, _NONE, frontier), _pick(offered, taken)
        two_left, three_left = _pick(tokens, index == parent), _pick(lefts, index == parent)
        passed = _pick(heritage, index == parent)


def grow_tree(
    memory: Memory, image: Tensor, count: Tensor, forced: Tensor | None,
    length: int, row: int, nodes: int, spine: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    fields, trust = empty_tree(count, nodes)
    entries = memory.keys.shape[2]
    with launch.on_device(count):
        grow_tree_kernel[(len(count),)](
            fields, trust, *memory, *launch.strided(image, 2), count, count.stride(0),
            *launch.strided(forced, 1), len(count), length, row, nodes, spine,
            entries, triton.next_power_of_2(entries), max(32, triton.next_power_of_2(nodes)),
            num_warps=1 if entries <= 256 else 4,  # within one warp, a reduction needs no barrier
        )  # fmt: skip
    return fields, trust


@triton.jit(do_not_specialize=["batch", "nodes"])
def remember_kernel(
    out: tensor, keys: tensor, choices: tensor, scores: tensor, fields: tensor,
    top_tokens: tensor, top_scores: tensor, steps: tensor, step_strides: tl.tuple,
    batch: tensor, nodes: tensor, ENTRIES: constexpr, NODE_BLOCK: constexpr,
) -> None:  # fmt: skip
    request, index = tl.program_id(0).to(tl.int64), tl.arange(0, NODE_BLOCK)[:, None]
    real, node = index < nodes, request * nodes + index
    field, rank = tl.arange(0, _KEY)[None, :], tl.arange(0, _CHOICES)[None, :]
    key = tl.load(fields + field * batch * nodes + node, real)
    key = tl.where((field == 0) & (tl.load(top_tokens + node * _CHOICES, real) < 0), -1, key)
    entry = ENTRIES // 4 * 3 + index
    if steps is not None:
        first = (tl.load(steps + request * step_strides[0]) & 0xFFFFF).to(tl.int32) * nodes
        entry, key = (
            (first + index) % (ENTRIES // 4 * 3),
            tl.where(field == _KEY - 1, key & 255, key),
        )
    tl.store(out + node, entry, real)
    tl.store(keys + (request * _KEY + field) * ENTRIES + entry, key, real)
    to, at = (request * ENTRIES + entry) * _CHOICES + rank, node * _CHOICES + rank
    tl.store(choices + to, tl.load(top_tokens + at, real), real)
    tl.store(scores + to, tl.load(top_scores + at, real), real)


def remember(
    memory: Memory, fields: Tensor, choices: Tensor, scores: Tensor, steps: Tensor | None
) -> Tensor:
    _, batch, nodes = fields.shape
    out = fields.new_empty((batch, nodes))
    with launch.on_device(out):
        remember_kernel[(batch,)](
            out, *memory, fields, choices.contiguous(), scores.contiguous(),
            *launch.strided(steps, 1), batch, nodes,
            memory.keys.shape[2], max(32, triton.next_power_of_2(nodes)),
        )  # fmt: skip
    return out
