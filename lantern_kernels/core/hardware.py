"""Facts about a device that decide how kernels are launched on it."""

import functools

import torch


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Kernels size their grids by this. Interpreted on a CPU, they run an H100's schedules."""
    if device.type != "cuda":
        return 132
    return torch.cuda.get_device_properties(device).multi_processor_count


def block_per_node(batch: int, nodes: int, device: torch.device) -> bool:
    """Whether `verify` should judge all nodes at once, or only those on each request's path."""
    return nodes > 1 and 2 * batch * nodes <= 3 * multiprocessors(device)
