"""Launchers over the compiled CPU extension."""

from .extension import why_not

__all__ = ["DEVICES", "OPERATIONS", "why_not"]

DEVICES = ("cpu",)
OPERATIONS = {
    "aggregate",
    "build_tree",
    "compact_cache",
    "distribution",
    "proximity_table",
    "sample",
    "tree_attention",
    "uniforms",
    "verify",
    # A model's layers.
    "add_norm",
    "conv3x3",
    "gelu",
    "linear",
    "linear_float32",
    "packed_linear",
    "rotate_and_store",
    "swiglu",
    # Shared noise.
    "noisy_top_k",
    "verify_with_noise",
    # Recall.
    "grow_tree",
    "remember",
    # A decoder's bookkeeping.
    "commit",
    "couple",
    "gather_inputs",
    "likeliest",
    "place_nodes",
}
