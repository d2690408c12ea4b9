"""The layer operations, for the tests that run every operation and that compile every kernel."""

import torch

from lantern_kernels.ops import layers
from lantern_kernels.ops.rotation import HeadNorms, Rotary, Rotation


def linear(backend, x, weight, bias):
    return layers.linear(x, weight, bias, backend)


def add_norm(backend, x, change, weight):
    return layers.add_norm(x, change, weight, 1e-5, backend)


def swiglu(backend, x):
    return layers.swiglu(x, backend)


def rotate_and_store(backend, qkv, cache, root, depth, rates, gain):
    cache, norms = cache.clone(), HeadNorms(gain, -gain, gain[:1], gain[1:])
    queries = [
        Rotation(Rotary(rates, grid=grid), -root // 2, root, depth).rotate_and_store(
            qkv, cache, layer, norms, backend
        )
        for layer, grid in enumerate((0, 3))
    ]
    return *queries, cache


INPUTS = {
    linear: lambda: (torch.randn(5, 37), torch.randn(35, 37), torch.randn(35)),
    add_norm: lambda: (*torch.randn(2, 3, 37), torch.randn(37)),
    swiglu: lambda: (torch.randn(3, 38),),
    rotate_and_store: lambda: (
        torch.randn(2, 3, 48),
        torch.randn(2, 2, 2, 1, 9, 12),
        torch.randint(-2, 9, (2,)),
        torch.randint(3, (2, 4)),
        torch.rand(6),
        torch.randn(2, 12),
    ),
}


def compile_calls(empty):
    """`empty(*shape, dtype=)` makes the tensors, in bf16 unless told."""
    x, index = empty(2, 59, 1280), empty(2, 59, dtype=torch.int64)
    layers.add_norm(x, x, x[0, 0], 1e-5, "triton")
    layers.add_norm(empty(1, 1), None, empty(1), 1e-5, "triton")
    layers.swiglu(empty(2, 59, 7168), "triton")
    for heads, kv_heads, width, grid, count, places, norms in [
        (20, 20, 64, 16, 59, (index[:, 0], index), None),  # LlamaGen
        (32, 8, 128, 0, 1, (index[:, 0], index[0]), True),  # Chameleon's norms, grouped heads
        (32, 32, 100, 1, 7, (), None),  # a prefix
    ]:
        rotary = Rotary(empty(width // 2, dtype=torch.float32), grid=grid)
        norms = norms and HeadNorms(*(empty(n, width) for n in (heads, heads, kv_heads, kv_heads)))
        qkv, cache = (
            empty(2, count, (heads + 2 * kv_heads) * width),
            empty(1, 2, 2, kv_heads, 64, width),
        )
        Rotation(rotary, index[:, 0], *places).rotate_and_store(qkv, cache, 0, norms, "triton")
