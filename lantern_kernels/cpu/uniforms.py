"""Launches csrc/cpu/uniforms.cpp."""

import torch
from torch import Tensor

from .extension import native


def uniforms(seeds: Tensor, counter: Tensor, n: int) -> Tensor:
    out = seeds.new_empty((seeds.shape[0], n), dtype=torch.float32)
    native.uniforms(seeds=seeds, counter=counter, out=out)
    return out
