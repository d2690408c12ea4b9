"""Triton kernels and their launchers. Importing this file does not import Triton."""

import importlib

import torch

DEVICES = ("cuda",)
OPERATIONS = {
    "verify", "distribution", "aggregate", "sample", "uniforms",
    "build_tree", "tree_attention", "compact_cache", "proximity_table",
    "noisy_top_k", "verify_with_noise", "grow_tree", "remember",
    "add_norm", "rotate_and_store", "swiglu",
    "place_nodes", "commit", "couple", "likeliest", "gather_inputs",
}  # fmt: skip


def why_not(device: torch.device) -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run `pip install triton`"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return (
            f"the tensors are on {device}; move them to a CUDA GPU, or set TRITON_INTERPRET=1 "
            "before Python starts to run CPU tensors in Triton's interpreter"
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than sm_80"
    return None
