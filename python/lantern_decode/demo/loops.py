"""The ordinary model's sampling loop, as its authors would write it and with a `Speculator`."""

from typing import NamedTuple

import torch
from torch import Tensor

import lantern_kernels as lk

from .gpt import GPT


class Sampled(NamedTuple):
    tokens: Tensor  # [length]
    steps: int  # the model's passes, the label's included


@torch.inference_mode()
def ordinary(model: GPT, label: int, seed: int, cfg_scale: float, top_k: int = 0) -> Sampled:
    cond, uncond = model.prefill([label])
    generator = torch.Generator(cond.device).manual_seed(seed)
    tokens: list[Tensor] = []
    while True:
        logits = (uncond + cfg_scale * (cond - uncond)).view(1, -1)
        if top_k:
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
        tokens.append(torch.multinomial(logits.softmax(1), 1, generator=generator))
        if len(tokens) == model.length:
            return Sampled(torch.cat(tokens).flatten(), model.length)
        cond, uncond = model(tokens[-1], len(tokens) - 1)


@torch.inference_mode()
def speculative(
    model: GPT, label: int, seed: int, cfg_scale: float, top_k: int = 0, nodes: int = 16
) -> Sampled:
    cond, uncond = model.prefill([label])
    spec = lk.Speculator(
        cond,
        uncond_logits=uncond,
        length=model.length,
        row=model.row,
        seeds=[seed],
        nodes=nodes,
        cfg_scale=cfg_scale,
        top_k=top_k,
    )
    for step in spec:
        cond, uncond = model(step.tokens, step.start)
        spec.accept(cond, uncond_logits=uncond)
    return Sampled(spec.tokens[0], spec.steps)
