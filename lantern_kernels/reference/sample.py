"""Inverse-CDF draws."""

import torch
from torch import Tensor


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """[...,1]: the id that `uniform` [...,1] picks from `weights` [...,V], or -1 if all are 0."""
    width = weights.shape[-1]
    ids = torch.arange(width, dtype=torch.float32, device=weights.device)
    running = weights.cumsum(-1)
    possible = weights > 0
    past = possible & (running > uniform * running[..., -1:])
    first = torch.where(past, ids, width).amin(-1, keepdim=True)
    last = torch.where(possible, ids, -1).amax(-1, keepdim=True)
    return torch.minimum(first, last).long()


def sample(probs: Tensor, uniforms: Tensor) -> Tensor:
    # The scale lifts denormal probabilities to where their products with a uniform are exact.
    weights = torch.where((probs > 0) & (probs < torch.inf), probs.float() * 2.0**64, 0.0)
    tokens = []
    for index in range(uniforms.shape[-1]):
        tokens.append(draw(weights, uniforms[..., index : index + 1]))
        weights = weights.scatter(-1, tokens[-1].clamp(min=0), 0.0)
    return torch.cat(tokens, -1).contiguous()
