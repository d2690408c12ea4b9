"""Launches csrc/cpu/sample.cpp."""

import torch
from torch import Tensor

from .extension import native


def sample(probs: Tensor, uniforms: Tensor) -> Tensor:
    out = probs.new_empty(uniforms.shape, dtype=torch.int64)
    native.sample(probs=probs, uniforms=uniforms, out=out)
    return out
