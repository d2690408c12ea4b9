"""Token selection ambiguity: how little probability a model's likeliest tokens hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

import lantern_kernels as lk

from ..engine.request import Request
from ..models.base import ImageModel


@torch.no_grad()
def top_probabilities(
    model: ImageModel, requests: Sequence[Request], images: Tensor, cfg_scale: float
) -> Tensor:
    """[images,length,2]: the guided probability of the top token, and of the top ten together."""
    index = torch.arange(model.length, device=model.device)[None]
    found = []
    for request, image in zip(requests, images, strict=True):
        tokens = image[:-1].repeat(2, 1).to(model.device, torch.int64)
        states = model.states(model.condition([request.prompt], [request.negative_prompt]), tokens)
        cond, uncond = model.head(states[:, -model.length :], index)
        scale = cfg_scale if request.cfg_scale is None else request.cfg_scale
        p = lk.distribution(cond, uncond_logits=uncond, cfg_scale=scale)
        top = p.topk(min(10, model.vocabulary)).values
        found.append(torch.stack([top[:, 0], top.sum(1)], 1).cpu())
    return torch.stack(found)
