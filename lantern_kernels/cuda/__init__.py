"""Launchers over the compiled CUDA extension."""

import torch

from . import extension

DEVICES = ("cuda",)
OPERATIONS = {"verify", "distribution", "aggregate", "noisy_top_k", "verify_with_noise"}


def why_not(device: torch.device) -> str | None:
    return extension.why_not(device)
