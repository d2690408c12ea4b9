"""Generating under a stopwatch."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..decoder import Decoder, Result
from ..models.base import ImageModel, Prompt


class Timed(NamedTuple):
    results: list[Result]
    seconds: float  # for the tokens; turning them into pixels costs every method the same

    @property
    def tokens_a_step(self) -> float:
        return sum(len(r.tokens) for r in self.results) / sum(r.steps for r in self.results)

    @property
    def pooled_share(self) -> float:
        return sum(r.relaxed for r in self.results) / sum(len(r.tokens) for r in self.results)


def timed(
    decoder: Decoder,
    model: ImageModel,
    prompts: Sequence[Prompt],
    seed: int,
    batch_size: int,
    progress: Callable[[int], object] | None = None,
) -> Timed:
    results, seconds, warm = list[Result](), 0.0, 0
    for first in range(0, len(prompts), batch_size):
        batch = prompts[first : first + batch_size]
        if model.device.type != "cpu" and len(batch) != warm:  # compile and capture off the clock
            warm = len(decoder.generate(batch, batch_size=batch_size))
        began = time.perf_counter()
        results += decoder.generate(
            batch, seed=seed + first, batch_size=batch_size, progress=progress
        )
        seconds += time.perf_counter() - began
    return Timed(results, seconds)
