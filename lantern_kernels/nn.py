"""The fused layers of a Llama block."""

from .ops.block import WholeBlocks
from .ops.layers import add_norm, linear, swiglu
from .ops.rotation import HeadNorms, Rotary, Rotation

__all__ = ["HeadNorms", "Rotary", "Rotation", "WholeBlocks", "add_norm", "linear", "swiglu"]
