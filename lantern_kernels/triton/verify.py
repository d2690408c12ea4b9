"""One launch for a batch of trees, on the two schedules that csrc/cuda/verify.cu describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .. import backends
from ..arguments import Drafts, Pooling, Target
from ..verdict import Status, packed_size
from . import launch, ticket
from .aggregate import table_arguments, valid_budget
from .node import COLUMN_BITS, NONE, UNSOUND, judge_greedy, judge_sampled
from .row import line, read, row_at, setting, softmax, valid_filters
from .tree import climb, rounds

_BAD_PARAMETER, _BAD_TREE, _BAD_TOKEN, _BAD_LOGITS = (constexpr(int(s)) for s in list(Status)[1:])


@triton.jit
def _read_tree(
    token: tensor, parent: tensor, valid: tensor, nodes: tensor, first: tensor,
    max_depth: tensor, max_children: tensor, WIDTH: constexpr, ROUNDS: constexpr,
) -> tuple:  # fmt: skip
    """The status, and for each node its parent (itself if it has none), column and liveness."""
    index = tl.arange(0, 1 << ROUNDS)
    drafted = (index > 0) & (token != -1)
    linked = drafted & (parent >= 0) & (parent < index)
    up = tl.where(linked, parent, index).to(tl.int32)
    top, depth = climb(up, linked.to(tl.int32), ROUNDS)
    live = top == 0
    broken = tl.where(index == 0, parent != -1, drafted & ~linked) | (live & (depth > max_depth))
    if max_children < nodes - 1:
        counts = tl.sum(
            ((up[None, :] == index[:, None]) & (live & linked)[None, :]).to(tl.int32), 1
        )
        broken = broken | (counts > max_children)
    inside = (token >= first) & (token < first + WIDTH)
    faults = tl.where(broken, _BAD_TREE, tl.where(live & drafted & ~inside, _BAD_TOKEN, NONE))
    status = tl.min(tl.where(valid, faults, _BAD_PARAMETER))
    column = tl.where(inside, token - first, 0).to(tl.int32)
    return tl.where(status == NONE, 0, status), up, column, live


@triton.jit
def _write_verdict(
    out: tensor, request: tensor, batch: tensor, nodes: tensor, first: tensor, status: tensor,
    up: tensor, column: tensor, outcome: tensor, fresh: tensor, ROUNDS: constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, 1 << ROUNDS)
    passed = (outcome > 0) & (index > 0)
    # One climb counts the nodes of a path in the high bits and its relaxed ones in the low.
    steps = tl.where(passed, 256 + (outcome == 2).to(tl.int32), 0)
    top, sums = climb(tl.where(passed, up, index), steps, ROUNDS)
    merit = (sums >> 8 << 16) + ((255 - index) << 8) + (sums & 255)
    best = tl.max(tl.where(top == 0, tl.where(fresh == UNSOUND, NONE, merit), 0))
    status = tl.where((status == 0) & (best == NONE), _BAD_LOGITS, status)
    length = tl.where(status == 0, (best >> 16) + 1, 0)

    # A node is on the path if the end is its descendant, and then its depth is its place.
    end, depth = tl.where(status == 0, 255 - ((best >> 8) & 255), 0), sums >> 8
    walker, jump = tl.zeros_like(index) + end, up
    distance = tl.maximum(length - 1 - depth, 0)
    for bit in tl.static_range(ROUNDS):
        walker = tl.where(((distance >> bit) & 1) != 0, tl.gather(jump, walker, 0), walker)
        jump = tl.gather(jump, jump, 0)
    on_path = (status == 0) & (top == 0) & (walker == index)

    tokens = out + request * nodes
    size = tl.full((), batch, tl.int64) * nodes
    tl.store(tokens + depth - 1, first + column, on_path & (index > 0))
    tl.store(tokens + depth, first + fresh, on_path & (index == end))
    tl.store(tokens + size + depth, index, on_path)
    tl.store(tokens + index, -1, (index >= length) & (index < nodes))
    tl.store(tokens + size + index, -1, (index >= length) & (index < nodes))
    counts = out + 2 * size + request
    tl.store(counts, length)
    tl.store(counts + batch, tl.where(status == 0, best & 255, 0))
    tl.store(counts + 2 * batch, status)


@triton.jit(do_not_specialize=["batch", "nodes", "max_depth", "max_children"])
def verify_kernel(
    out: tensor, scratch: tensor, marks: tensor,
    batch: tensor, nodes: tensor, first: tensor, max_depth: tensor, max_children: tensor,
    draft_probs: tensor, draft_strides: tl.tuple, tokens: tensor, token_strides: tl.tuple,
    parents: tensor, parent_strides: tl.tuple, uniforms: tensor, uniform_strides: tl.tuple,
    cond: tensor, cond_strides: tl.tuple, uncond: tensor, uncond_strides: tl.tuple,
    scales: tensor, scale_stride: tensor, scale: tensor,
    temperatures: tensor, temperature_stride: tensor, temperature: tensor,
    top_ks: tensor, top_k_stride: tensor, top_k: tensor,
    top_ps: tensor, top_p_stride: tensor, top_p: tensor,
    values: tensor, value_stride: tensor, number: tensor,
    neighbors: tensor, neighbor_strides: tl.tuple, codes: tensor, k: tensor, shift: tensor,
    KIND: constexpr, K: constexpr, GUIDED: constexpr, FROM_Q: constexpr, GREEDY: constexpr,
    SAMPLING: constexpr, ROUNDS: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """GREEDY and SAMPLING say which kinds of request the batch may hold."""
    program = tl.program_id(0)
    request, own = program.to(tl.int64), program * 0
    if scratch is not None:
        request, own = request // nodes, program % nodes
        seen = ticket.peek(scratch + request)
    filters = (
        setting(scales, scale_stride, scale, request),
        setting(temperatures, temperature_stride, temperature, request),
        setting(top_ks, top_k_stride, top_k, request),
        setting(top_ps, top_p_stride, top_p, request),
    )
    value = setting(values, value_stride, number, request)
    table = (neighbors, neighbor_strides[0], neighbor_strides[1], codes, k, shift)

    index = tl.arange(0, 1 << ROUNDS)
    real, wide = index < nodes, index.to(tl.int64)
    token = tl.load(tokens + request * token_strides[0] + wide * token_strides[1], real, other=-1)
    parent = index - 1
    if parents is not None:
        parents += request * parent_strides[0]
        parent = tl.load(parents + wide * parent_strides[1], real, other=-1)
    valid = valid_filters(filters, GUIDED) & valid_budget(value, KIND)
    if uniforms is not None:
        uniforms += request * uniform_strides[0]
        uniform = tl.load(uniforms + wide * uniform_strides[1], real, other=0.0)
        valid = valid & (uniform >= 0) & (uniform < 1)
    status, up, column, live = _read_tree(
        token, parent, valid, nodes, first, max_depth, max_children, WIDTH, ROUNDS
    )

    outcome, fresh = tl.zeros_like(index), tl.zeros_like(index)
    node = tl.min(tl.where(live & (index == own) & (status == 0), index, NONE))
    while node < NONE:
        row = row_at(cond, cond_strides, uncond, uncond_strides, request, node, first, filters[0])
        held, low, high, sound = read(row, WIDTH, BLOCK, GUIDED)
        drawn = tl.full((), UNSOUND, tl.int32)
        if sound:
            weight = softmax(row, held, low, high, filters, WIDTH, GUIDED)
            waiting = tl.where((up == node) & (index > node), (index << COLUMN_BITS) + column, NONE)
            if GREEDY:  # noqa: SIM102 (the outer test is made at compile time)
                if filters[1] == 0:
                    outcome, drawn = judge_greedy(
                        row, held, weight, waiting, outcome, table, value, KIND, K, WIDTH, GUIDED
                    )
            if SAMPLING:  # noqa: SIM102
                if filters[1] > 0:
                    q = line(draft_probs, draft_strides, request, node, first)
                    state = (marks + program.to(tl.int64) * WIDTH, q, draft_strides[2])
                    outcome, drawn = judge_sampled(
                        row, held, weight, waiting, outcome, table, value, state,
                        uniforms, uniform_strides[1], KIND, K, FROM_Q, WIDTH, GUIDED,
                    )  # fmt: skip
        fresh = tl.where(index == node, drawn, fresh)
        onward = (outcome > 0) & (index > node) & (scratch is None)
        node = tl.min(tl.where(onward, index, NONE))

    last = own == 0
    if scratch is not None:
        results = (scratch + batch + request * nodes).to(tl.pointer_type(tl.int32))
        tl.store(results + index, outcome, real & (up == own) & (index > own))
        tl.store(results + nodes + index, fresh, index == own)
        last = ticket.is_last(scratch + request, seen, nodes)
        outcome = tl.load(results + index, last & live & (index > 0), 0, cache_modifier=".cg")
        fresh = tl.load(results + nodes + index, last & live, 0, cache_modifier=".cg")
    if last:
        _write_verdict(
            out, request, batch, nodes, first, status, up, column, outcome, fresh, ROUNDS
        )


def verify(target: Target, drafts: Drafts, pooling: Pooling) -> list[Tensor]:
    logits, tokens, lo, hi = target.logits, drafts.tokens, target.lo, target.hi
    batch, nodes = tokens.shape
    out = logits.new_empty(packed_size(batch, nodes), dtype=torch.int64)
    programs, scratch = batch, None
    # A program needs a byte a column, which the second test keeps from growing with N.
    if backends.block_per_node(batch, nodes, logits.device) and batch * nodes * (hi - lo) <= 2**22:
        programs, scratch = batch * nodes, out.new_empty(batch * (nodes + 1))
    marks = logits.new_empty(programs * (hi - lo), dtype=torch.int8)
    table, size = table_arguments(pooling.neighbors, tokens, pooling.offset - lo)
    mixed = isinstance(target.temperature, Tensor)
    with launch.on_device(logits):
        verify_kernel[(programs,)](
            out, scratch, marks, batch, nodes, lo, drafts.max_depth, drafts.max_children,
            *launch.strided(logits if drafts.probs is None else drafts.probs, 3),
            *launch.strided(tokens, 2), *launch.strided(drafts.parents, 2),
            *launch.strided(drafts.uniforms, 2),
            *launch.target(target), *launch.setting(pooling.budget), *table,
            KIND=pooling.kind, K=size, GUIDED=target.uncond is not None,
            FROM_Q=drafts.probs is not None,
            GREEDY=mixed or target.temperature == 0, SAMPLING=mixed or target.temperature != 0,
            ROUNDS=rounds(nodes), **launch.row_shape(hi - lo),
            enable_fp_fusion=False,  # every back end must round z alike, or their ties would differ
        )  # fmt: skip
    return [out]
