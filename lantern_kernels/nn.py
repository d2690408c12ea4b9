"""The fused layers of a Llama model, and of a pixel decoder.

Each runs a kernel where its tensors' device has one. A call that needs a gradient, mixes dtypes or
holds a tensor subclass runs as PyTorch's own operations.
"""

from .ops.block import BlockWeights, FusedBlocks
from .ops.convolution import conv3x3
from .ops.layers import add_norm, gelu, is_batch_invariant, linear, swiglu
from .ops.packing import PackedWeight, pack
from .ops.rotation import HeadNorms, Rotary, Rotation

__all__ = [
    "BlockWeights",
    "FusedBlocks",
    "HeadNorms",
    "PackedWeight",
    "Rotary",
    "Rotation",
    "add_norm",
    "conv3x3",
    "gelu",
    "is_batch_invariant",
    "linear",
    "pack",
    "swiglu",
]
