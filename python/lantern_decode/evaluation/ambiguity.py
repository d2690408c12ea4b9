"""Token selection ambiguity: how little probability a model's likeliest tokens hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

import lantern_kernels as lk

from ..decoder import Result
from ..models.base import ImageModel


@torch.no_grad()
def top_probabilities(model: ImageModel, results: Sequence[Result], cfg_scale: float) -> Tensor:
    """[images,length,2]: the guided probability of the top token, and of the top ten together."""
    index, found = torch.arange(model.length, device=model.device)[None], []
    for result in results:
        tokens = torch.tensor([result.tokens[:-1]] * 2, dtype=torch.int64, device=model.device)
        states = model.states(model.condition([result.prompt]), tokens)
        cond, uncond = model.head(states[:, -model.length :], index)
        p = lk.distribution(cond, uncond_logits=uncond, cfg_scale=cfg_scale)
        top = p.topk(min(10, model.vocabulary)).values
        found.append(torch.stack([top[:, 0], top.sum(1)], 1).cpu())
    return torch.stack(found)
