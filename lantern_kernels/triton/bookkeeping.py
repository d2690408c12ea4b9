"""A decoding step's index arithmetic, a program a request."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core import checks
from ..core.arguments import Progress
from . import launch

_NODES = constexpr(checks.MAX_NODES)


@triton.jit(do_not_specialize=["nodes", "rows", "length", "vocabulary"])
def place_kernel(
    live: tensor,
    inputs: tensor,
    positions: tensor,
    tokens: tensor,
    token_strides: tl.tuple,
    depth: tensor,
    depth_strides: tl.tuple,
    last: tensor,
    count: tensor,
    nodes: tensor,
    rows: tensor,
    length: tensor,
    vocabulary: tensor,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, _NODES).to(tl.int64)
    real = index < nodes
    token = tl.load(tokens + request * token_strides[0] + index * token_strides[1], real, other=0)
    token = tl.where(index == 0, tl.load(last + request), token.to(tl.int64))
    position = tl.load(depth + request * depth_strides[0] + index * depth_strides[1], real, other=0)
    position += tl.load(count + request)
    tl.store(live + request * nodes + index, tl.where(position <= length, token, -1), real)
    for row in range(rows):
        at = (request * rows + row) * nodes + index
        tl.store(inputs + at, tl.minimum(tl.maximum(token, 0), vocabulary - 1), real)
        tl.store(positions + at, position, real)


def place_nodes(
    tokens: Tensor,
    depth: Tensor,
    last: Tensor,
    count: Tensor,
    rows: int,
    length: int,
    vocabulary: int,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes = tokens.shape
    live, inputs, positions = (count.new_empty((batch * n, nodes)) for n in (1, rows, rows))
    with launch.on_device(tokens):
        place_kernel[(batch,)](
            live,
            inputs,
            positions,
            tokens,
            tokens.stride(),
            depth,
            depth.stride(),
            last.contiguous(),
            count.contiguous(),
            nodes,
            rows,
            length,
            vocabulary,
        )
    return live, inputs, positions


@triton.jit(do_not_specialize=["batch", "nodes", "rows", "length"])
def commit_kernel(
    tokens: tensor,
    path: tensor,
    count: tensor,
    last: tensor,
    root: tensor,
    steps: tensor,
    relaxed: tensor,
    status: tensor,
    packed: tensor,
    batch: tensor,
    nodes: tensor,
    rows: tensor,
    length: tensor,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, _NODES)
    before = tl.load(count + request)
    size = tl.full((), batch, tl.int64) * nodes
    tl.debug_barrier()  # every thread branches on the old count
    if (before >= 0) & (before < length):
        fields = packed + 2 * size + request
        taken = tl.minimum(tl.minimum(tl.maximum(tl.load(fields), 0), nodes), length - before)
        fault = tl.load(fields + 2 * batch)
        new = index < taken
        emitted = packed + request * nodes + index
        at = request * length + before + index
        token = tl.load(emitted, new, other=0)
        tl.store(tokens + at, token, new)
        tl.store(path + at, tl.load(emitted + size, new, other=0), new)
        tl.store(last + request + 0 * index, token, index == taken - 1)
        advance = tl.where(fault != 0, length - before, taken)
        tl.store(status + request, fault)
        tl.store(count + request, before + advance)
        tl.atomic_add(steps + request, 1, sem="relaxed")
        tl.atomic_add(relaxed + request, tl.load(fields + batch), sem="relaxed")
        tl.atomic_add(root + request * rows + index, advance, index < rows, sem="relaxed")


def commit(progress: Progress, packed: Tensor, nodes: int) -> None:
    if not all(x.is_contiguous() for x in progress):
        raise ValueError("the tensors of progress must be contiguous")
    batch, length = progress.tokens.shape
    rows = progress.root.shape[1]
    with launch.on_device(packed):
        commit_kernel[(batch,)](*progress, packed, batch, nodes, rows, length)
