"""The generator of reference/uniforms.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from . import launch


@triton.jit
def _mix(x0: tensor, x1: tensor, BY: constexpr) -> tuple:
    x0 += x1
    return x0, ((x1 << BY) | (x1 >> (32 - BY))) ^ x0


@triton.jit
def threefry(k0: tensor, k1: tensor, x0: tensor, x1: tensor) -> tuple:
    k2 = k0 ^ k1 ^ 0x1BD11BDA
    x0 = x0 + k0
    x1 = x1 + k1
    for group in tl.static_range(1, 6):
        x0, x1 = _mix(x0, x1, 13 if group % 2 == 1 else 17)
        x0, x1 = _mix(x0, x1, 15 if group % 2 == 1 else 29)
        x0, x1 = _mix(x0, x1, 26 if group % 2 == 1 else 16)
        x0, x1 = _mix(x0, x1, 6 if group % 2 == 1 else 24)
        k0, k1, k2 = k1, k2, k0
        x0 = x0 + k0
        x1 = x1 + k1 + group
    return x0, x1


@triton.jit
def halves(at: tensor) -> tuple:
    x = tl.load(at).to(tl.int64)
    return x.to(tl.uint32), (x >> 32).to(tl.uint32)


@triton.jit
def uniforms_kernel(
    out: tensor,
    seeds: tensor,
    seed_stride: tensor,
    counter: tensor,
    counter_stride: tensor,
    n: tensor,
    BLOCK: constexpr,
) -> None:
    blocks = tl.cdiv(n, BLOCK)
    request = (tl.program_id(0) // blocks).to(tl.int64)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    s0, s1 = halves(seeds + request * seed_stride)
    c0, c1 = halves(counter + request * counter_stride)
    k0, k1 = threefry(s0, s1, c0, c1)
    bits = threefry(k0, k1, index.to(tl.uint32), tl.zeros((BLOCK,), tl.uint32))[0]
    tl.store(out + request * n + index, (bits >> 8).to(tl.float32) * 2.0**-24, index < n)


def uniforms(seeds: Tensor, counter: Tensor, n: int) -> Tensor:
    out = seeds.new_empty((len(seeds), n), dtype=torch.float32)
    with launch.on_device(seeds):
        uniforms_kernel[(len(seeds) * triton.cdiv(n, 256),)](
            out, seeds, seeds.stride(0), counter, counter.stride(0), n, BLOCK=256
        )
    return out
