"""Depths and ancestor masks, a program a tree."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch


@triton.jit
def climb(up: tensor, values: tensor, ROUNDS: constexpr) -> tuple:
    """Follows `up` [N] to a node that points at itself, whose value must be 0.

    Returns that node and the sum of `values` on the way. Each round doubles the distance.
    """
    for _ in tl.static_range(ROUNDS):
        values += tl.gather(values, up, 0)
        up = tl.gather(up, up, 0)
    return up, values


@triton.jit
def tree_kernel(
    depths: tensor,
    ancestors: tensor,
    parents: tensor,
    strides: tl.tuple,
    nodes: tensor,
    WORDS: constexpr,
    ROUNDS: constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, 1 << ROUNDS)
    real = index < nodes
    at = parents + request * strides[0] + index.to(tl.int64) * strides[1]
    parent = tl.load(at, real, other=-1)
    linked = (parent >= 0) & (parent < index)
    up = tl.where(linked, parent, index).to(tl.int32)
    top, depth = climb(up, linked.to(tl.int32), ROUNDS)
    tl.store(depths + request * nodes + index, depth, real)
    for word in tl.static_range(WORDS):
        # The bits along a path are distinct, so their sum is their union.
        _, bits = climb(up, tl.where(linked & (index >> 5 == word), 1 << (index & 31), 0), ROUNDS)
        bits += tl.where(top >> 5 == word, 1 << (top & 31), 0)
        tl.store(ancestors + (request * nodes + index) * WORDS + word, bits, real)


def rounds(nodes: int) -> int:
    """log2 of the length of the vectors that hold a tree."""
    return max(5, (nodes - 1).bit_length())


def build_tree(parents: Tensor) -> tuple[Tensor, Tensor]:
    batch, nodes = parents.shape
    words = triton.cdiv(nodes, 32)
    depth = parents.new_empty((batch, nodes), dtype=torch.int64)
    ancestors = parents.new_empty((batch, nodes, words), dtype=torch.int32)
    with launch.on_device(parents):
        tree_kernel[(batch,)](
            depth,
            ancestors,
            parents,
            parents.stride(),
            nodes,
            words,
            rounds(nodes),
            num_warps=1 if nodes <= 64 else 8,  # within one warp, a gather needs no barrier
        )
    return depth, ancestors
