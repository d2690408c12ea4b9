"""What follows from the device: the default batch, and whether a batch can show in an image."""

import os
from pathlib import Path

import torch

from ..models.base import ImageModel

_USABLE = 0.9  # of a device's memory
_RESERVE = 2**31  # bytes, for the runtime and the pixel decoder
_CAPTION_SLOTS = 256
_NODES = 64
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def batch_shows(model: ImageModel) -> bool:
    """Whether the logits' rounding, and so an image, can depend on the batch and on the tree."""
    return not model.batch_invariant


def total_memory(device: torch.device) -> int:
    """In bytes. What is free is never asked, or an image would depend on what else is running."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "hpu" or not hasattr(os, "sysconf"):
        return 96 * 2**30  # Gaudi 2's
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return total if limit == "max" else min(total, int(limit))


def bytes_an_image(model: ImageModel) -> int:
    """Its KV cache under guidance, with a drafter's layer, and a step's fp32 logits and q."""
    shape = model.shape
    slots = model.length + _NODES + (1 if model.labels else _CAPTION_SLOTS)
    slot = (shape.layers + 1) * 2 * shape.kv_heads * shape.head_dim * model.dtype.itemsize
    return 2 * slots * slot + 4 * _NODES * model.vocabulary * 4


def default_batch_size(model: ImageModel, most: int = 8) -> int:
    """`most`, or else the largest power of two that fits beside the weights."""
    weights = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    spare = int(_USABLE * total_memory(model.device)) - weights - _RESERVE
    images = max(1, spare // bytes_an_image(model))
    return most if images >= most else 1 << (images.bit_length() - 1)
