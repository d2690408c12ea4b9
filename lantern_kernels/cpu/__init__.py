"""Launchers over the compiled CPU extension."""

import torch

DEVICES = ("cpu",)
OPERATIONS: set[str] = set()


def why_not(device: torch.device) -> str | None:
    return "it was not built"
