"""Owns a batch's memory, and the graphs that step it."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import lantern_kernels as lk

from ..models.base import ImageModel
from .batch import Batch
from .guidance import Guidance
from .step import Method, step


class Size(NamedTuple):
    """What a step spends on drafting."""

    nodes: int
    network: bool  # whether it runs a trained drafter


class Runner:
    """`methods` has an entry for each size that a step may use. All share the largest's memory."""

    def __init__(
        self,
        model: ImageModel,
        methods: Mapping[Size, Method],
        guidance: Guidance,
        places: int,
        prompt_slots: int,
    ) -> None:
        self.methods, self.prompt_slots = methods, prompt_slots
        largest = methods[max(methods)].drafter
        self.batch = Batch.idle(model, guidance, places, prompt_slots + model.length, largest.nodes)
        self.batch.memory.update(largest.allocate(self.batch))
        self.graphs: dict[tuple[int, Size], Callable[[], None]] = {}

    def graph_places(self, images: int) -> int:
        """A power of two, so that graphs are few. A CPU has no graphs, and runs no idle place."""
        if self.batch.count.is_cpu:
            return images
        return min(1 << (images - 1).bit_length(), self.batch.size)

    def step(self, images: int, size: Size) -> None:
        """Advances the images in the first places."""
        key = places, _ = self.graph_places(images), size
        if key not in self.graphs:
            method, device = self.methods[size], self.batch.count.device
            run: Callable[[], None] = functools.partial(step, self.batch.first(places), method)
            if method.drafter.capturable and isinstance(method.rule, lk.Rule):
                run = lk.capture(run, device, share=next(iter(self.graphs.values()), None))
            self.graphs[key] = run
        self.graphs[key]()

    def counts(self, images: int) -> list[int]:
        """The tokens that each has so far. This waits for the device."""
        return self.batch.count[:images].tolist()
