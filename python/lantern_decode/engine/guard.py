"""Checks a GPU's kernels before they make images, since a wrong kernel leaves no other sign."""

import torch

from ..models.base import ImageModel


def check_kernels(model: ImageModel, *, proximity: bool = False) -> None:
    """On CUDA, `auto` stops using each kernel that fails a small case at the model's sizes.

    The cases run once in a process for a device and sizes. Pass `proximity` before building a
    table of neighbors.
    """
    if model.device.type != "cuda":
        return
    from lantern_kernels.selfcheck import guard  # a CPU is spared this import

    guard(
        model.device,
        model.dtype,
        () if proximity else ["proximity_table"],
        vocabulary=model.vocabulary,
        head_width=model.shape.head_dim,
        logits_dtype=torch.float32,  # every head's
    )
