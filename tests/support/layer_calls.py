"""The layer operations, for the test that compiles every kernel."""

import torch

from lantern_kernels.ops import layers
from lantern_kernels.ops.rotation import HeadNorms, Rotary, Rotation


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
