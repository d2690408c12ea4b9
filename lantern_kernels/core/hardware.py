"""Facts about a device that decide how kernels are launched on it."""

import functools
import math

import torch

_MOST_SPLITS = 8


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Kernels size their grids by this. Interpreted on a CPU, they run an H100's schedules."""
    if device.type != "cuda":
        return 132
    return torch.cuda.get_device_properties(device).multi_processor_count


def block_per_node(batch: int, nodes: int, device: torch.device) -> bool:
    """Whether `verify` should judge all nodes at once, or only those on each request's path."""
    return nodes > 1 and 2 * batch * nodes <= 3 * multiprocessors(device)


def key_splits(query_tiles: int, keys: int, device: torch.device) -> int:
    """Among how many blocks attention should divide the keys of each tile of queries."""
    return _key_splits(query_tiles, math.ceil(keys / 256), multiprocessors(device))


@functools.cache
def _key_splits(query_tiles: int, lengths: int, multiprocessors: int) -> int:
    """The split of `lengths` times 256 keys that leaves the busiest multiprocessor least to do."""

    def cost(splits: int) -> float:  # starting and merging a split costs about 128 keys
        return math.ceil(query_tiles * splits / multiprocessors) * (lengths / splits + 0.5)

    return min(range(1, min(lengths, _MOST_SPLITS) + 1), key=cost, default=1)
