"""Owns a batch's memory, and the graphs that step it."""

import functools
from collections.abc import Callable, Mapping

import lantern_kernels as lk

from ..models.base import ImageModel
from .batch import Batch
from .guidance import Guidance
from .step import Method, step


class Runner:
    """`methods` has an entry for each number of nodes that a step may use."""

    def __init__(
        self,
        model: ImageModel,
        methods: Mapping[int, Method],
        guidance: Guidance,
        places: int,
        prompt_slots: int,
    ) -> None:
        self.methods, self.prompt_slots = methods, prompt_slots
        self.batch = Batch.idle(model, guidance, places, prompt_slots + model.length, max(methods))
        self.batch.memory.update(methods[max(methods)].drafter.allocate(self.batch))
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}

    def graph_size(self, images: int) -> int:
        """A power of two, so that graphs are few. A CPU has no graphs, and runs no idle place."""
        if self.batch.count.is_cpu:
            return images
        return min(1 << (images - 1).bit_length(), self.batch.size)

    def step(self, images: int, nodes: int) -> None:
        """Advances the images in the first places."""
        key = size, _ = self.graph_size(images), nodes
        if key not in self.graphs:
            method, device = self.methods[nodes], self.batch.count.device
            run: Callable[[], None] = functools.partial(step, self.batch.first(size), method)
            if method.drafter.capturable and isinstance(method.rule, lk.Rule):
                run = lk.capture(run, device, share=next(iter(self.graphs.values()), None))
            self.graphs[key] = run
        self.graphs[key]()

    def counts(self, images: int) -> list[int]:
        """The tokens that each has so far. This waits for the device."""
        return self.batch.count[:images].tolist()
