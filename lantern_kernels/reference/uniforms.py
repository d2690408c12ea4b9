"""Threefry-2x32 with 20 rounds (Salmon et al., 2011), which needs only 32-bit adds and shifts.

The seed and the counter give a row's key; the key and a column's index give its 24 bits.
"""

import torch
from torch import Tensor

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def threefry(k0: Tensor, k1: Tensor, x0: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
    """All int32, which wraps as the unsigned original does."""
    keys = (k0, k1, k0 ^ k1 ^ 0x1BD11BDA)
    x0 = x0 + k0
    x1 = x1 + k1
    for group in range(1, 6):
        for turn in range(4):
            by = _ROTATIONS[(4 * (group - 1) + turn) % 8]
            x0 = x0 + x1
            x1 = ((x1 << by) | ((x1 >> (32 - by)) & ((1 << by) - 1))) ^ x0
        x0 = x0 + keys[group % 3]
        x1 = x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    # Two shifts stay defined on int32, and on a device that narrows int64.
    return x.int()[:, None], (x >> 16 >> 16).int()[:, None]


def uniforms(seeds: Tensor, counter: Tensor, n: int) -> Tensor:
    key = threefry(*halves(seeds), *halves(counter))
    index = torch.arange(n, dtype=torch.int32, device=seeds.device)
    bits, _ = threefry(*key, index, torch.zeros_like(index))
    return ((bits >> 8) & 0xFFFFFF).float() * 2.0**-24
