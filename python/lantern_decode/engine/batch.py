"""The state of B images in progress, in tensors that a graph can keep."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import Progress

from ..errors import BadType
from ..models.base import Context, ImageModel
from . import cache
from .guidance import Guidance


class _Views(dict[str, Tensor]):
    """A drafter's memory as one graph sees it. A new tensor here would not move with its image."""

    def __setitem__(self, name: str, value: Tensor) -> None:
        if value is not self.get(name):  # `+=` assigns the same tensor again
            raise BadType(
                f"batch.memory[{name!r}] cannot be assigned: make it in `allocate`, "
                "and update it in place, as with `copy_`"
            )


@dataclass(frozen=True, eq=False)
class Batch:
    """Every tensor starts with the B requests. A drafter reads them, and writes only `memory`."""

    model: ImageModel
    guidance: Guidance
    slots: int  # that the prompt and the image may take in the cache; a tree comes after them
    tokens: Tensor  # [B,length]: the image. Only the first `count` are its own yet
    count: Tensor  # [B]
    last: Tensor  # [B,1]: the newest token. It is the next tree's root; the model has not read it
    path: Tensor  # [B,length]: the node that each token followed, so 0 where a step began
    steps: Tensor  # [B]
    relaxed: Tensor  # [B]
    status: Tensor  # [B]: an `lk.Status`
    seeds: Tensor  # [B]
    cfg_scale: Tensor  # [B]
    temperature: Tensor  # [B]
    top_k: Tensor  # [B]
    top_p: Tensor  # [B]
    start: Tensor  # [B,rows]: as in `Context`
    shift: Tensor  # [B,rows]
    root: Tensor  # [B,rows]: the slot that `last` will take
    cache: Tensor
    memory: dict[str, Tensor]  # the drafter's
    log_probs: Tensor | None  # [B,length+1], if kept: the last column takes what falls off the end

    @classmethod
    def idle(
        cls,
        model: ImageModel,
        guidance: Guidance,
        images: int,
        slots: int,
        nodes: int,
        log_probs: bool,
    ) -> "Batch":
        """Every image is a finished one, which a step leaves as it is."""

        def full(value: float, *shape: int) -> Tensor:
            dtype = torch.int64 if isinstance(value, int) else torch.float32
            return torch.full((images, *shape), value, dtype=dtype, device=model.device)

        return cls(
            model,
            guidance,
            slots,
            tokens=full(0, model.length),
            count=full(model.length),
            last=full(0, 1),
            path=full(0, model.length),
            steps=full(0),
            relaxed=full(0),
            status=full(0),
            seeds=full(0),
            cfg_scale=full(1.0),
            temperature=full(1.0),
            top_k=full(0),
            top_p=full(1.0),
            start=full(0, guidance.rows),
            shift=full(0, guidance.rows),
            root=full(1, guidance.rows),
            cache=cache.allocate(model.shape, images, guidance.rows, slots + nodes, model),
            memory={},
            log_probs=full(0.0, model.length + 1) if log_probs else None,
        )

    @property
    def size(self) -> int:
        return self.count.shape[0]

    def _own_tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def _tensors(self) -> list[Tensor]:
        return [*self._own_tensors().values(), *self.memory.values()]

    def first(self, images: int, device: str | None = None) -> "Batch":
        """A smaller batch over the same memory, or its copy on another `device`."""

        def part(tensors: dict[str, Tensor]) -> dict[str, Any]:
            return {name: x[:images].to(device) for name, x in tensors.items()}

        memory = _Views(part(self.memory))
        return dataclasses.replace(self, memory=memory, **part(self._own_tensors()))

    def take(self, index: int, source: "Batch", source_index: int) -> None:
        """Copies an image to `index`. The source's caches may have fewer slots.

        An unguided source's one row fills both rows here, which guidance then leaves as it is.
        """
        for mine, theirs in zip(self._tensors(), source._tensors(), strict=True):
            if mine.shape[2:] != theirs.shape[2:]:
                corner: Any = (..., *map(slice, theirs.shape[2:]))
                mine = mine[corner]
            mine[index] = theirs[source_index]

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(*(getattr(self, name) for name in Progress._fields))

    @functools.cached_property
    def context(self) -> Context:
        """For the model's pass, which adds its tree."""
        layers = cache.by_layer(self.cache)
        return Context(self.start.flatten(), self.shift.flatten(), layers, root=self.root.flatten())

    def target(self, logits: Tensor) -> dict[str, Any]:
        """Logits [R,M,V] as the arguments that `lk.verify` and `lk.distribution` share."""
        cond, uncond = self.guidance.split(logits)
        return {
            "logits": cond,
            "uncond_logits": uncond,
            "cfg_scale": self.cfg_scale,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
        }

    def logits(self, states: Tensor, ahead: int | Tensor) -> Tensor:
        """[R,M,V] from `states` [R,M,width], for the tokens at `count` + `ahead` ([M] or [B,M])."""
        if self.model.forced is None:
            return self.model.head(states, None)
        return self.model.head(states, self.guidance.each_row(self.count[:, None] + ahead))

    def probabilities(self, logits: Tensor) -> Tensor:
        """[B,M,V] from logits [R,M,V], under each request's guidance and filters."""
        return lk.distribution(**self.target(logits))
