"""Rotary embedding with both cache writes, a program for some heads of one token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..reference.rotation import HEAD_NORM_EPS, HeadNorms, Positions, empty_queries
from . import launch

_EPS = constexpr(HEAD_NORM_EPS)


@triton.jit
def _load(
    heads: tensor, wanted: tensor, HALF: constexpr, PAIRS: constexpr, ADJACENT: constexpr
) -> tuple[tensor, tensor]:
    """From pointers [heads,1], each pair's first and second column, fp32 [heads,PAIRS]."""
    if ADJACENT:
        columns = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(heads + columns, wanted & (columns < 2 * HALF), other=0.0)
        a, b = tl.split(tl.reshape(both, (heads.shape[0], PAIRS, 2)))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        a = tl.load(heads + pair, wanted & (pair < HALF), other=0.0)
        b = tl.load(heads + HALF + pair, wanted & (pair < HALF), other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _store(
    heads: tensor,
    step: tensor,
    wanted: tensor,
    a: tensor,
    b: tensor,
    HALF: constexpr,
    PAIRS: constexpr,
    ADJACENT: constexpr,
) -> None:
    if ADJACENT:
        columns = tl.arange(0, 2 * PAIRS)[None, :].to(tl.int64)
        both = tl.reshape(tl.join(a, b), (heads.shape[0], 2 * PAIRS))
        tl.store(heads + columns * step, both, wanted & (columns < 2 * HALF))
    else:
        pair = tl.arange(0, PAIRS)[None, :].to(tl.int64)
        tl.store(heads + pair * step, a, wanted & (pair < HALF))
        tl.store(heads + (HALF + pair) * step, b, wanted & (pair < HALF))


@triton.jit
def _turns(
    position: tensor,
    rates: tensor,
    scale: tensor,
    GRID: constexpr,
    HALF: constexpr,
    PAIRS: constexpr,
) -> tuple[tensor, tensor]:
    """cos and sin, [1,PAIRS]."""
    pair = tl.arange(0, PAIRS)[None, :]
    steps = position
    if GRID:
        steps = tl.where(pair < HALF // 2, position // GRID, position % GRID)
        scale = tl.where(position < 0, 0.0, scale)
    angles = steps.to(tl.float32) * tl.load(rates + pair, pair < HALF, other=0.0)
    return tl.cos(angles) * scale, tl.sin(angles) * scale


@triton.jit(do_not_specialize=["count", "skipped", "slots"])
def rotate_kernel(
    qkv: tensor,
    q: tensor,
    count: tensor,
    cache: tensor,
    strides: tl.tuple,
    slots: tensor,
    roots: tensor,
    root_stride: tensor,
    shifts: tensor,
    shift_stride: tensor,
    depths: tensor,
    depth_strides: tl.tuple,
    skipped: tensor,
    rates: tensor,
    scale: tensor,
    q_weight: tensor,
    q_bias: tensor,
    k_weight: tensor,
    k_bias: tensor,
    Q_HEADS: constexpr,
    KV_HEADS: constexpr,
    HALF: constexpr,
    GRID: constexpr,
    HEADS: constexpr,
    PAIRS: constexpr,
) -> None:
    WIDTH: constexpr = 2 * HALF
    ADJACENT: constexpr = GRID > 0
    token = tl.program_id(0).to(tl.int64)
    row = (tl.program_id(0) // count).to(tl.int64)
    entry = token - row * count
    node = skipped + entry
    root = tl.zeros((), tl.int64)
    depth = node
    if roots is not None:
        root = tl.load(roots + row * root_stride)
    if depths is not None:
        depth = tl.load(depths + row * depth_strides[0] + node * depth_strides[1])
    position = root + depth + tl.load(shifts + row * shift_stride)

    # Heads are numbered through the queries, the keys and the values.
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    ALL: constexpr = Q_HEADS + 2 * KV_HEADS
    is_q = head < Q_HEADS
    is_v = head >= Q_HEADS + KV_HEADS
    old_a, old_b = _load(qkv + (token * ALL + head) * WIDTH, head < ALL, HALF, PAIRS, ADJACENT)
    kv_head = head - Q_HEADS - tl.where(is_v, KV_HEADS, 0)
    a = old_a
    b = old_b
    if q_weight is not None:
        inside = tl.arange(0, PAIRS)[None, :] < HALF
        mean = tl.sum(a + b, 1, keep_dims=True) / WIDTH
        a = tl.where(inside, a - mean, 0.0)
        b = tl.where(inside, b - mean, 0.0)
        unit = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / WIDTH + _EPS)
        at = tl.where(is_q, head, kv_head) * WIDTH
        gains = _load(tl.where(is_q, q_weight + at, k_weight + at), ~is_v, HALF, PAIRS, ADJACENT)
        biases = _load(tl.where(is_q, q_bias + at, k_bias + at), ~is_v, HALF, PAIRS, ADJACENT)
        a = a * unit * gains[0] + biases[0]
        b = b * unit * gains[1] + biases[1]
    cos, sin = _turns(position, rates, scale, GRID, HALF, PAIRS)
    turned_a = tl.where(is_v, old_a, a * cos - b * sin)
    turned_b = tl.where(is_v, old_b, b * cos + a * sin)

    q += ((row * Q_HEADS + head) * count + entry) * WIDTH
    _store(q, 1, is_q, turned_a, turned_b, HALF, PAIRS, ADJACENT)
    slot = root + node
    cache += is_v.to(tl.int64) * strides[0] + row * strides[1] + kv_head * strides[2]
    kept = ~is_q & (head < ALL) & (slot >= 0) & (slot < slots)
    _store(cache + slot * strides[3], strides[4], kept, turned_a, turned_b, HALF, PAIRS, ADJACENT)


def rotate_and_store(
    qkv: Tensor, cache: Tensor, layer: int, positions: Positions, norms: HeadNorms
) -> Tensor:
    q = empty_queries(qkv, cache)
    root, depth, shift, rates, scale, grid = positions
    if q.numel() == 0:
        return q
    rows, q_heads, count, width = q.shape
    kv_heads, slots = cache.shape[3:5]
    pairs = triton.next_power_of_2(width // 2)
    heads = 512 // pairs
    with launch.on_device(qkv):
        rotate_kernel[rows * count, triton.cdiv(q_heads + 2 * kv_heads, heads)](
            qkv.contiguous(),
            q,
            count,
            cache[layer],
            cache.stride()[1:],
            slots,
            root,
            0 if root is None else root.stride(0),
            shift,
            shift.stride(0),
            *launch.strided(depth, 2),
            0 if depth is None else depth.shape[-1] - count,
            rates.contiguous(),
            scale,
            *(x if x is None else x.contiguous() for x in norms),
            q_heads,
            kv_heads,
            width // 2,
            grid,
            heads,
            pairs,
        )
    return q
