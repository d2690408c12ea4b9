"""The state of B images in progress, in tensors that a graph can keep."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import Progress

from ..models.base import Context, ImageModel
from . import cache
from .guidance import Guidance


class _Views(dict[str, Tensor]):
    """A drafter's memory as one graph sees it. A new tensor here would not move with its image."""

    def __setitem__(self, name: str, value: Tensor) -> None:
        if value is not self.get(name):  # `+=` assigns the same tensor again
            raise TypeError(
                f"batch.memory[{name!r}] cannot be assigned: make it in `allocate`, "
                "and update it in place, as with `copy_`"
            )


@dataclass(frozen=True, eq=False)
class Batch:
    """Every tensor starts with the B places. A drafter reads them, and writes only `memory`."""

    model: ImageModel
    guidance: Guidance
    slots: int  # that the prompt and the image may take in the cache; a tree comes after them
    tokens: Tensor  # [B,length]: the image. Only the first `count` are its own yet
    count: Tensor  # [B]
    last: Tensor  # [B,1]: the newest token. It is the next tree's root; the model has not read it
    path: Tensor  # [B,length]: the node that each token followed, so 0 where a step began
    log_probs: Tensor  # [B,length+1]: the last column takes what falls off the end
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

    @classmethod
    def idle(
        cls, model: ImageModel, guidance: Guidance, places: int, slots: int, nodes: int
    ) -> "Batch":
        """Every place holds a finished image, which a step leaves as it is."""

        def full(value: float, *shape: int) -> Tensor:
            dtype = torch.int64 if isinstance(value, int) else torch.float32
            return torch.full((places, *shape), value, dtype=dtype, device=model.device)

        length, rows = model.length, guidance.rows
        return cls(
            model, guidance, slots,
            tokens=full(0, length), count=full(length), last=full(0, 1), path=full(0, length),
            log_probs=full(0.0, length + 1), steps=full(0), relaxed=full(0), status=full(0),
            seeds=full(0), cfg_scale=full(1.0), temperature=full(1.0), top_k=full(0),
            top_p=full(1.0), start=full(0, rows), shift=full(0, rows), root=full(1, rows),
            cache=cache.allocate(model.shape, places, rows, slots + nodes, model), memory={},
        )  # fmt: skip

    @property
    def size(self) -> int:
        return self.count.shape[0]

    def _own_tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def _tensors(self) -> Iterator[Tensor]:
        yield from self._own_tensors().values()
        yield from self.memory.values()

    def first(self, places: int) -> "Batch":
        """A smaller batch over the same memory."""
        views: dict[str, Any] = {name: x[:places] for name, x in self._own_tensors().items()}
        memory = _Views({name: x[:places] for name, x in self.memory.items()})
        return dataclasses.replace(self, memory=memory, **views)

    def take(self, place: int, source: "Batch", its_place: int) -> None:
        """Copies an image into `place`. The source's caches may have fewer slots."""
        for mine, theirs in zip(self._tensors(), source._tensors(), strict=True):
            if mine.shape[1:] != theirs.shape[1:]:
                mine = mine[(slice(None), *map(slice, theirs.shape[1:]))]
            mine[place] = theirs[its_place]

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(*(getattr(self, name) for name in Progress._fields))

    @functools.cached_property
    def context(self) -> Context:
        """For the model's pass, which adds its tree."""
        start, shift, root = (x.flatten() for x in (self.start, self.shift, self.root))
        return Context(start, shift, cache.by_layer(self.cache), root=root)

    def target(self, logits: Tensor) -> dict[str, Any]:
        """Logits [R,M,V] as the arguments that `lk.verify` and `lk.distribution` share."""
        cond, uncond = self.guidance.split(logits)
        return {
            "logits": cond, "uncond_logits": uncond, "cfg_scale": self.cfg_scale,
            "temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p,
        }  # fmt: skip

    def logits(self, states: Tensor, ahead: int | Tensor) -> Tensor:
        """[R,M,V] from `states` [R,M,width], for the tokens at `count` + `ahead` ([M] or [B,M])."""
        if self.model.forced is None:
            return self.model.head(states, None)
        return self.model.head(states, self.guidance.each_row(self.count[:, None] + ahead))

    def probabilities(self, logits: Tensor) -> Tensor:
        """[B,M,V] from logits [R,M,V], under each request's guidance and filters."""
        return lk.distribution(**self.target(logits))
