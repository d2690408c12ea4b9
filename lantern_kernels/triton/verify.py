"""One launch for a batch of trees, on the two schedules that csrc/cuda/verify.cu describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core import hardware, rules
from ..core.arguments import Drafts, Pooling, Target
from ..core.verdict import Status, packed_size
from . import launch, ticket
from .aggregate import BOUNDED_TV, table_arguments, valid_budget
from .filters import softmax
from .node import COLUMN_BITS, NONE, UNSOUND, judge_greedy, judge_sampled
from .row import line, read, row_at, setting, valid_filters
from .tree import climb, rounds

_BAD_PARAMETER, _BAD_TREE, _BAD_TOKEN, _BAD_LOGITS = (constexpr(int(s)) for s in list(Status)[1:])


@triton.jit
def read_tree(
    token: tensor,
    parent: tensor,
    valid: tensor,
    nodes: tensor,
    first: tensor,
    max_depth: tensor,
    max_children: tensor,
    WIDTH: constexpr,
    ROUNDS: constexpr,
) -> tuple:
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
def write_verdict(
    out: tensor,
    request: tensor,
    batch: tensor,
    nodes: tensor,
    first: tensor,
    status: tensor,
    up: tensor,
    column: tensor,
    outcome: tensor,
    fresh: tensor,
    ROUNDS: constexpr,
) -> tuple:
    """Returns which nodes are on the accepted path, their places in it, and its length."""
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
    end = tl.where(status == 0, 255 - ((best >> 8) & 255), 0)
    depth = sums >> 8
    walker = tl.zeros_like(index) + end
    jump = up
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
    return on_path, depth, length


# Only the rows' strides and alignment repay a variant of their own.
@triton.jit(
    do_not_specialize=[
        "per_node",
        "batch",
        "nodes",
        "max_depth",
        "max_children",
        "codes",
        "k",
        "shift",
        "tokens",
        "token_stride",
        "token_step",
        "parents",
        "parent_stride",
        "parent_step",
        "uniforms",
        "uniform_stride",
        "uniform_step",
        *launch.SETTINGS,
        "values",
        "value_stride",
    ]
)
def verify_kernel(
    out: tensor,
    spent_out: tensor,
    scratch: tensor,
    marks: tensor,
    per_node: tensor,
    batch: tensor,
    nodes: tensor,
    first: tensor,
    max_depth: tensor,
    max_children: tensor,
    draft_probs: tensor,
    draft_strides: tl.tuple,
    tokens: tensor,
    token_stride: tensor,
    token_step: tensor,
    parents: tensor,
    parent_stride: tensor,
    parent_step: tensor,
    uniforms: tensor,
    uniform_stride: tensor,
    uniform_step: tensor,
    cond: tensor,
    cond_strides: tl.tuple,
    uncond: tensor,
    uncond_strides: tl.tuple,
    scales: tensor,
    scale_stride: tensor,
    scale: tensor,
    temperatures: tensor,
    temperature_stride: tensor,
    temperature: tensor,
    top_ks: tensor,
    top_k_stride: tensor,
    top_k: tensor,
    top_ps: tensor,
    top_p_stride: tensor,
    top_p: tensor,
    values: tensor,
    value_stride: tensor,
    number: tensor,
    neighbors: tensor,
    neighbor_strides: tl.tuple,
    codes: tensor,
    k: tensor,
    shift: tensor,
    KIND: constexpr,
    K: constexpr,
    GUIDED: constexpr,
    FROM_Q: constexpr,
    GREEDY: constexpr,
    SAMPLING: constexpr,
    ROUNDS: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    """GREEDY and SAMPLING say which kinds of request the batch may hold."""
    program = tl.program_id(0)
    sharing = tl.where(per_node != 0, nodes, 1)
    request = (program // sharing).to(tl.int64)
    own = program % sharing
    seen = ticket.peek(scratch + request)
    marks += program.to(tl.int64) * ((WIDTH + 63) // 64 * 4)
    filters = (
        setting(scales, scale_stride, scale, request),
        setting(temperatures, temperature_stride, temperature, request),
        setting(top_ks, top_k_stride, top_k, request),
        setting(top_ps, top_p_stride, top_p, request),
    )
    value = setting(values, value_stride, number, request)
    table = (neighbors, neighbor_strides[0], neighbor_strides[1], codes, k, shift)

    index = tl.arange(0, 1 << ROUNDS)
    real = index < nodes
    wide = index.to(tl.int64)
    token = tl.load(tokens + request * token_stride + wide * token_step, real, other=-1)
    parent = index - 1
    if parents is not None:
        parents += request * parent_stride
        parent = tl.load(parents + wide * parent_step, real, other=-1)
    valid = valid_filters(filters, GUIDED) & valid_budget(value, KIND)
    if uniforms is not None:
        uniforms += request * uniform_stride
        uniform = tl.load(uniforms + wide * uniform_step, real, other=0.0)
        valid = valid & (uniform >= 0) & (uniform < 1)
    status, up, column, live = read_tree(
        token, parent, valid, nodes, first, max_depth, max_children, WIDTH, ROUNDS
    )
    if per_node:
        ticket.tag(scratch + request, seen)

    outcome = tl.zeros_like(index)
    fresh = tl.zeros_like(index)
    spent = tl.zeros(index.shape, tl.float32)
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
                    outcome, drawn, cost = judge_sampled(
                        (row, weight, marks, q, draft_strides[2]),
                        held,
                        waiting,
                        outcome,
                        table,
                        value,
                        uniforms,
                        uniform_step,
                        KIND,
                        K,
                        FROM_Q,
                        WIDTH,
                        GUIDED,
                    )
                    spent = tl.where(index == node, cost, spent)
        fresh = tl.where(index == node, drawn, fresh)
        onward = (outcome > 0) & (index > node) & (per_node == 0)
        node = tl.min(tl.where(onward, index, NONE))

    last = own == 0
    if per_node:
        results = (scratch + batch + 2 * request * nodes).to(tl.pointer_type(tl.int32)) + index
        costs = results.to(tl.pointer_type(tl.float32)) + 2 * nodes
        tl.store(results, outcome, real & (up == own) & (index > own))
        tl.store(results + nodes, fresh, index == own)
        if KIND == BOUNDED_TV:
            tl.store(costs, spent, index == own)
        last = ticket.take(scratch + request, nodes)
        outcome = tl.load(results, last & live & (index > 0), 0, cache_modifier=".cg")
        fresh = tl.load(results + nodes, last & live, 0, cache_modifier=".cg")
        if KIND == BOUNDED_TV:
            spent = tl.load(costs, last & live, 0.0, cache_modifier=".cg")
    if last:
        on_path, depth, length = write_verdict(
            out, request, batch, nodes, first, status, up, column, outcome, fresh, ROUNDS
        )
        if KIND == BOUNDED_TV:
            tl.store(spent_out + request * nodes + depth, spent, on_path)
            tl.store(spent_out + request * nodes + index, 0.0, real & (index >= length))


def verify(target: Target, drafts: Drafts, pooling: Pooling) -> list[Tensor]:
    logits = target.logits
    tokens = drafts.tokens
    lo = target.lo
    hi = target.hi
    batch, nodes = tokens.shape
    out = logits.new_empty(packed_size(batch, nodes), dtype=torch.int64)
    bounded = pooling.kind == rules.BOUNDED_TV
    spent = logits.new_empty((batch, nodes), dtype=torch.float32) if bounded else None
    per_node = hardware.block_per_node(batch, nodes, logits.device)
    programs = batch * nodes if per_node else batch
    scratch = out.new_empty(batch + 2 * programs)  # a ticket a request, and each node's results
    marks = logits.new_empty(programs * triton.cdiv(hi - lo, 64) * 4, dtype=torch.int32)
    table, size = table_arguments(pooling.neighbors, tokens, pooling.offset - lo)
    trees = [launch.strided(x, 2) for x in (tokens, drafts.parents, drafts.uniforms)]
    mixed = isinstance(target.temperature, Tensor)
    with launch.on_device(logits):
        verify_kernel[(programs,)](
            out,
            spent,
            scratch,
            marks,
            int(per_node),
            batch,
            nodes,
            lo,
            drafts.max_depth,
            drafts.max_children,
            *launch.strided(logits if drafts.probs is None else drafts.probs, 3),
            *(item for x, strides in trees for item in (x, *strides)),
            *launch.target(target),
            *launch.setting(pooling.budget),
            *table,
            KIND=pooling.kind,
            K=size,
            GUIDED=target.uncond is not None,
            FROM_Q=drafts.probs is not None,
            GREEDY=mixed or target.temperature == 0,
            SAMPLING=mixed or target.temperature != 0,
            ROUNDS=rounds(nodes),
            **launch.row_shape(hi - lo),
            enable_fp_fusion=False,  # every back end must round z alike, or their ties would differ
        )
    return [out] if spent is None else [out, spent]
