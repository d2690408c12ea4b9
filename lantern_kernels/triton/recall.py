"""The operations of reference/recall.py, a program a request.

They use no tuple and no `tl.gather`, so that Triton 3.0 builds them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..reference import recall
from ..reference.recall import Memory, empty_tree
from . import launch

_INF = constexpr(float("inf"))
_CHOICES = constexpr(recall.CHOICES)
_KEY = constexpr(recall.KEY)
_NONE = constexpr(recall.NONE)
_WORST = constexpr(recall.WORST)
_DISTRUST = constexpr(recall.DISTRUST)
_UNIT = constexpr(recall.UNIT)
_COPY_COST = constexpr(recall.COPY_COST)
_MOST_COST = constexpr(recall.MOST_COST)
_LEFT, _TWO_LEFT, _THREE_LEFT, _UPPER_RIGHT, _ABOVE, _UPPER_LEFT = map(constexpr, recall.WEIGHTS)


@triton.jit
def _pick(values: tensor, chosen: tensor) -> tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def _committed(image: tensor, step: tensor, position: tensor, count: tensor) -> tensor:
    inside = (position >= 0) & (position < count)
    return tl.load(image + position.to(tl.int64) * step, inside, other=-1).to(tl.int32)


@triton.jit
def _trust(mismatch: tensor) -> tensor:
    return 1 - tl.minimum(mismatch, _WORST).to(tl.float32) / _DISTRUST


@triton.jit
def _penalty(theirs: tensor, mine: tensor, WEIGHT: constexpr) -> tensor:
    """What a differing token adds to mismatch << 18 | depth << 10 | entry."""
    return tl.where(theirs != mine, WEIGHT << 18, 0)


@triton.jit
def _costs(choices: tensor, scores: tensor, found: tensor, lane: tensor) -> tensor:
    """The costs of the children that an entry offers, repeated over the lanes; -1 for no child."""
    at = (found & 1023) * _CHOICES
    rank = lane & (_CHOICES - 1)
    mismatch = found >> 18
    real = tl.load(choices + at + rank) >= 0
    gaps = tl.load(scores + at) - tl.load(scores + at + rank)
    gaps = tl.where(real, gaps / (0.2 + tl.sqrt(mismatch.to(tl.float32) / _LEFT)), _INF)
    total = tl.sum(tl.where(lane < _CHOICES, tl.exp(-gaps), 0.0))
    costs = _UNIT * (gaps + tl.log(total / _trust(mismatch)))
    costs = tl.where(costs < _MOST_COST, tl.maximum(costs, 0.0), _MOST_COST).to(tl.int32)
    return tl.where(real, costs, -1)


@triton.jit(do_not_specialize=["batch", "length", "row", "nodes", "spine"])
def grow_tree_kernel(
    fields: tensor,
    trust: tensor,
    scratch: tensor,
    keys: tensor,
    choices: tensor,
    scores: tensor,
    image: tensor,
    image_stride: tensor,
    step: tensor,
    counts: tensor,
    count_stride: tensor,
    forced: tensor,
    forced_stride: tensor,
    batch: tensor,
    length: tensor,
    row: tensor,
    nodes: tensor,
    spine: tensor,
    ENTRIES: constexpr,
    ENTRY_BLOCK: constexpr,
    NODE_BLOCK: constexpr,
) -> None:
    """The loop is one long chain of results, so all that it can do without is before or after it.

    An *offer* is path cost << 11 | parent * CHOICES + rank. `scratch` [B,N,CHOICES] holds each
    node's offers, and registers only the best that is not yet taken.
    """
    RING: constexpr = ENTRIES // 4 * 3
    request = tl.program_id(0).to(tl.int64)
    scratch += request * nodes * _CHOICES
    choices += request * ENTRIES * _CHOICES
    scores += request * ENTRIES * _CHOICES
    image += request * image_stride
    count = tl.minimum(tl.maximum(tl.load(counts + request * count_stride), 1), length).to(tl.int32)

    entry = tl.arange(0, ENTRY_BLOCK)
    stored = entry < ENTRIES
    key = keys + request * _KEY * ENTRIES + entry
    key_position = tl.load(key, stored, other=-1)
    key_left = tl.load(key + ENTRIES, stored, other=-1)
    key_two_left = tl.load(key + 2 * ENTRIES, stored, other=-1)
    key_three_left = tl.load(key + 3 * ENTRIES, stored, other=-1)
    key_upper_right = tl.load(key + 4 * ENTRIES, stored, other=-1)
    key_above = tl.load(key + 5 * ENTRIES, stored, other=-1)
    key_upper_left = tl.load(key + 6 * ENTRIES, stored, other=-1)
    standing = ((tl.load(key + 7 * ENTRIES, stored, other=-1) & 0xFFFF) << 10) + entry

    # Only a node at an entry's own position is compared with it, so the row above is compared in
    # advance. Where that row is not committed, node `stand_in` supplies the token above.
    upper_right = _committed(image, step, key_position - row + 1, count)
    above = _committed(image, step, key_position - row, count)
    upper_left = _committed(image, step, key_position - row - 1, count)
    stand_in = key_position - row - count + 1
    last_stand_in = tl.max(tl.where(key_position < count + nodes, stand_in + 1, 0))
    partial = standing

    # For each node. `passed` is depth << 11 | source for its children, `only` is its one child's
    # token if no entry offers them, and `nearest` is its lookup among the target's entries.
    index = tl.arange(0, NODE_BLOCK)
    nothing = tl.full((NODE_BLOCK,), -1, tl.int32)
    tokens = nothing
    two_lefts = nothing
    three_lefts = nothing
    parents = nothing
    received = nothing
    passed = nothing
    only = nothing
    nearest = nothing
    best_offers = tl.full((NODE_BLOCK,), _NONE, tl.int32)

    lane = tl.arange(0, 32)  # a whole warp reduces integers in one instruction
    rank = lane & (_CHOICES - 1)
    token = _committed(image, step, count - 1, count)
    two_left = _committed(image, step, count - 2, count)
    three_left = _committed(image, step, count - 3, count)
    node = count * 0
    offer = node
    parent = node - 1
    taken = node - 1  # the parent's offers up to this one are used
    origin = node + ENTRIES  # the node's depth << 11 | source
    while (node < nodes) & (offer < _NONE):
        siblings = tl.load(scratch + (parent * _CHOICES + rank), parent >= 0, other=_NONE)
        own = index == node
        position = count + (origin >> 11)
        tokens = tl.where(own, token, tokens)
        two_lefts = tl.where(own, two_left, two_lefts)
        three_lefts = tl.where(own, three_left, three_lefts)
        parents = tl.where(own, parent, parents)
        received = tl.where(own, origin, received)

        if node <= tl.maximum(last_stand_in, 0):  # the root stands in for itself
            upper_right = tl.where(stand_in == node - 1, token, upper_right)
            above = tl.where(stand_in == node, token, above)
            upper_left = tl.where(stand_in == node + 1, token, upper_left)
            partial = standing + _penalty(key_upper_right, upper_right, _UPPER_RIGHT)
            partial += _penalty(key_above, above, _ABOVE)
            partial += _penalty(key_upper_left, upper_left, _UPPER_LEFT)
        matches = partial + _penalty(key_left, token, _LEFT)
        matches += _penalty(key_two_left, two_left, _TWO_LEFT)
        matches += _penalty(key_three_left, three_left, _THREE_LEFT)
        matches = tl.where(key_position == position, matches, _NONE)
        found = tl.min(matches)
        of_target = found
        if (found & 1023) >= RING:
            of_target = tl.min(tl.where(entry < RING, matches, _NONE))
        nearest = tl.where(own, of_target, nearest)

        child = node * 0 - 1
        if forced is not None:
            child = tl.load(forced + position * forced_stride, position < length, other=-1)
            child = child.to(tl.int32)
        if child >= 0:
            costs = tl.where(rank == 0, 0, -1)
        elif found < _NONE:
            costs = _costs(choices, scores, found, lane)
        else:
            child = _committed(image, step, position - row, count)
            if position - row >= count:
                child = _pick(tokens, index == position - row - count + 1)
            child = tl.where(child >= 0, child, token)
            costs = tl.where((rank == 0) & (child >= 0), _COPY_COST, -1)
        only = tl.where(own, child, only)
        source = tl.where(found < _NONE, found & 1023, origin & 2047)
        passed = tl.where(own, (origin & ~2047) + 2048 + source, passed)

        offers = (offer & ~2047) + node * _CHOICES + (costs << 11) + rank
        offers = tl.where((costs >= 0) & (position < length - 1), offers, _NONE)
        in_spine = (rank == 0) & (node < spine)
        onward = tl.min(tl.where(in_spine, offers, _NONE))
        offers = tl.where(in_spine, _NONE, offers)
        tl.store(scratch + (node * _CHOICES + rank), offers, lane < _CHOICES)
        tl.debug_barrier()
        next_sibling = tl.min(tl.where(siblings > taken, siblings, _NONE))
        best_offers = tl.where(index == parent, next_sibling, best_offers)
        best_offers = tl.where(own, tl.min(offers), best_offers)

        offer = tl.where(onward < _NONE, onward, tl.min(best_offers))
        taken = tl.where(onward < _NONE, -1, offer)
        parent = (offer & 2047) >> 3
        is_parent = index == parent
        origin = _pick(passed, is_parent)
        two_left = _pick(tokens, is_parent)
        three_left = _pick(two_lefts, is_parent)
        child = _pick(only, is_parent)
        listed = choices + ((origin & 2047) * _CHOICES + (offer & (_CHOICES - 1)))
        token = tl.load(listed, (child < 0) & (offer < _NONE), other=child)
        node += 1

    real = index < nodes
    live = index < node
    plane = batch * nodes
    fields += request * nodes
    out = fields + index
    depths = received >> 11
    mismatch = tl.minimum(nearest >> 18, _WORST)
    tl.store(out, tl.where(live, count + depths, -1), real)
    tl.store(out + plane, tokens, real)
    tl.store(out + 2 * plane, two_lefts, real)
    tl.store(out + 3 * plane, three_lefts, real)
    tl.store(out + 7 * plane, tl.where(live, (mismatch * 5 >> 3 << 8) + depths, -1), real)
    tl.store(out + 8 * plane, parents, real)
    tl.store(out + 9 * plane, tl.where(live, received & 2047, 0), real)
    tl.store(out + 10 * plane, tl.where(live, nearest & 1023, 0), real)
    trusted = tl.where(live & (nearest < _NONE), _trust(mismatch), 0.0)
    tl.store(trust + request * nodes + index, trusted, real)
    tl.debug_barrier()  # the tokens are read back
    for side in tl.static_range(3):  # upper right, above, upper left
        ahead = depths - row + 2 - side
        drafted = tl.load(fields + plane + ahead, live & (ahead > 0) & (ahead <= index), other=-1)
        upper = tl.where(ahead > 0, drafted, _committed(image, step, count + ahead - 1, count))
        tl.store(out + (4 + side) * plane, tl.where(live, upper, -1), real)


def grow_tree(
    memory: Memory,
    image: Tensor,
    count: Tensor,
    forced: Tensor | None,
    length: int,
    row: int,
    nodes: int,
    spine: int,
) -> tuple[Tensor, Tensor]:
    fields, trust = empty_tree(count, nodes)
    batch, _, entries = memory.keys.shape
    scratch = count.new_empty((batch, nodes, recall.CHOICES), dtype=torch.int32)
    with launch.on_device(count):
        grow_tree_kernel[(batch,)](
            fields,
            trust,
            scratch,
            *memory,
            image,
            *image.stride(),
            count,
            count.stride(0),
            forced,
            0 if forced is None else forced.stride(0),
            batch,
            length,
            row,
            nodes,
            spine,
            ENTRIES=entries,
            ENTRY_BLOCK=triton.next_power_of_2(entries),
            NODE_BLOCK=max(32, triton.next_power_of_2(nodes)),
            num_warps=1 if entries <= 256 else 4,  # within one warp, a reduction needs no barrier
        )
    return fields, trust


@triton.jit(do_not_specialize=["batch", "nodes"])
def remember_kernel(
    out: tensor,
    keys: tensor,
    choices: tensor,
    scores: tensor,
    fields: tensor,
    top_tokens: tensor,
    top_scores: tensor,
    steps: tensor,
    step_stride: tensor,
    batch: tensor,
    nodes: tensor,
    ENTRIES: constexpr,
    NODE_BLOCK: constexpr,
) -> None:
    RING: constexpr = ENTRIES // 4 * 3
    request = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, NODE_BLOCK)[:, None]
    field = tl.arange(0, _KEY)[None, :]
    rank = tl.arange(0, _CHOICES)[None, :]
    real = index < nodes
    node = request * nodes + index
    key = tl.load(fields + field * batch * nodes + node, real)
    key = tl.where((field == 0) & (tl.load(top_tokens + node * _CHOICES, real) < 0), -1, key)
    entry = RING + index
    if steps is not None:
        first = (tl.load(steps + request * step_stride) & 0xFFFFF).to(tl.int32) * nodes
        entry = (first + index) % RING
        key = tl.where(field == _KEY - 1, key & 255, key)
    tl.store(out + node, entry, real)
    tl.store(keys + (request * _KEY + field) * ENTRIES + entry, key, real)
    source = node * _CHOICES + rank
    destination = (request * ENTRIES + entry) * _CHOICES + rank
    tl.store(choices + destination, tl.load(top_tokens + source, real), real)
    tl.store(scores + destination, tl.load(top_scores + source, real), real)


def remember(
    memory: Memory, fields: Tensor, choices: Tensor, scores: Tensor, steps: Tensor | None
) -> Tensor:
    _, batch, nodes = fields.shape
    out = fields.new_empty((batch, nodes))
    with launch.on_device(out):
        remember_kernel[(batch,)](
            out,
            *memory,
            fields,
            choices.contiguous(),
            scores.contiguous(),
            steps,
            0 if steps is None else steps.stride(0),
            batch,
            nodes,
            ENTRIES=memory.keys.shape[2],
            NODE_BLOCK=max(32, triton.next_power_of_2(nodes)),
        )
    return out
