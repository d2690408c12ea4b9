"""The state of B images in progress, in tensors that a graph can keep."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import lantern_kernels as lk

from .models.base import ImageModel, Prefix


class Sampling(NamedTuple):
    cfg_scale: float
    temperature: float
    top_k: int
    top_p: float

    @classmethod
    def for_model(
        cls,
        model: ImageModel,
        cfg_scale: float | None,
        temperature: float,
        top_k: int | None,
        top_p: float,
    ) -> "Sampling":
        """None takes the setting that the model's authors use."""
        cfg_scale = model.cfg_scale if cfg_scale is None else cfg_scale
        return cls(cfg_scale, temperature, model.top_k if top_k is None else top_k, top_p)


class Batch:
    """The model runs R rows: the B requests, then their null prompts unless guidance is off."""

    def __init__(self, model: ImageModel, sampling: Sampling, size: int, prefix_slots: int) -> None:
        self.model, self.sampling, self.size = model, sampling, size
        self.guided, self.greedy = sampling.cfg_scale != 1, sampling.temperature == 0
        self.rows, self.prefix_slots = size * (2 if self.guided else 1), prefix_slots

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=model.device)

        self.tokens = zeros(size, model.length + 1)  # the last column takes what falls off the end
        self.seeds, self.count, self.steps, self.relaxed, self.status = (
            zeros(size) for _ in range(5)
        )
        self.start, self.origin, self.image_slot = (zeros(self.rows) for _ in range(3))

    def reset(self, prefix: Prefix, seeds: list[int]) -> None:
        for counter in (self.count, self.steps, self.relaxed, self.status):
            counter.zero_()
        self.seeds.copy_(torch.tensor(seeds))
        self.start.copy_(prefix.start)
        self.origin.copy_(prefix.origin)
        self.image_slot.fill_(prefix.embeds.shape[1])

    def each_row(self, x: Tensor) -> Tensor:
        """[B,...] to [R,...]."""
        return torch.cat([x, x]) if self.guided else x

    def last_token(self) -> Tensor:
        """[B,1]: the next tree's root, which the model has not read yet."""
        return self.tokens.gather(1, self.count[:, None] - 1)

    def last_index(self) -> Tensor:
        """[R,1]: that token's number in the image."""
        return self.each_row(self.count - 1)[:, None]

    def uniforms(self, n: int) -> Tensor:
        return lk.uniforms(self.seeds, self.steps, n)

    def guidance(self, logits: Tensor) -> dict[str, Any]:
        """Logits [R,M,V] as the arguments that `lk.verify` and `lk.distribution` share."""
        uncond = logits[self.size :] if self.guided else None
        return {"logits": logits[: self.size], "uncond_logits": uncond} | self.sampling._asdict()

    def commit(self, verdict: lk.Verdict) -> None:
        """Appends each unfinished request's new tokens. A fault finishes its request."""
        length, active = self.model.length, self.count < self.model.length
        places = self.count[:, None] + torch.arange(verdict.tokens.shape[1], device=active.device)
        self.tokens.scatter_(1, places.clamp(max=length), verdict.tokens.clamp(min=0))
        self.steps += active
        self.relaxed += verdict.relaxed
        self.status += verdict.status * active
        self.count += verdict.length + length * verdict.status
        self.count.clamp_(max=length)
