"""Launchers over the compiled CUDA extension."""

import torch

from . import extension

DEVICES = ("cuda",)
# No GPU has timed these against Triton's, so `auto` takes them only where Triton cannot serve.
LAST_RESORT = {"tree_attention", "proximity_table"}
OPERATIONS = {"verify", "distribution", "aggregate", "noisy_top_k", "verify_with_noise"}
OPERATIONS |= LAST_RESORT


def why_not(device: torch.device) -> str | None:
    return extension.why_not(device)
