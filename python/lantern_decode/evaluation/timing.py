"""Drawing images under a stopwatch, in turns with plain decoding."""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..decoder import Decoder
from ..engine.request import Request
from ..engine.result import Result
from ..errors import BadValue
from ..models.base import ImageModel, Prompt
from .rows import Estimate, mean

ROUNDS = 8

Progress = Callable[[int], object] | None


class Fault(BadValue):
    """An image failed. Figures from the others alone would flatter the method."""


class Drawn:
    """What a method's images showed, without a `Result` for each."""

    def __init__(self, model: ImageModel, count: int) -> None:
        self.model = model
        self.tokens = torch.zeros(count, model.length, dtype=torch.int32)
        self.steps = np.zeros(count)
        self.relaxed = np.zeros(count)
        self.emitted = np.zeros(model.length + 1)  # [n]: the steps that emitted n tokens
        self.last_of_step = np.zeros(model.length)  # [position]: the images where a step ended here
        self.seconds = 0.0
        self.speed_ups: list[float] = []

    def add(self, index: int, result: Result) -> None:
        self.tokens[index] = torch.tensor(result.tokens)
        self.steps[index] = result.steps
        self.relaxed[index] = result.relaxed
        np.add.at(self.emitted, result.accepted[1:], 1)  # the prompt's pass has no drafts
        self.last_of_step[np.cumsum(result.accepted) - 1] += 1

    def figures(self) -> dict[str, Estimate]:
        length = self.model.length
        return {
            "tokens_a_step": _carried(mean(self.steps), lambda steps: length / steps),
            "seconds": Estimate(self.seconds),
            "speed_up": _carried(mean(np.log(self.speed_ups or [1])), np.exp),
            "pooled_share": mean(self.relaxed / length),
        }

    def by_depth(self) -> list[float]:
        """Entry d: the share of steps that accepted more than d drafts."""
        at_least = self.emitted[::-1].cumsum()[::-1] / max(1, self.emitted.sum())
        return np.trim_zeros(at_least[2:], "b").tolist()

    def by_cell(self) -> list[list[float]]:
        """[rows,columns]: the share of tokens that cost no step of their own."""
        share = torch.from_numpy(1 - self.last_of_step / len(self.tokens))
        return self.model.to_grid(share[None])[0].round(decimals=4).tolist()


def _carried(x: Estimate, function: Callable[[float], float]) -> Estimate:
    """`function` of an estimate, with its error to first order."""
    if x.error is None:
        return Estimate(float(function(x.value)))
    change = function(x.value + x.error * 1e-3) - function(x.value)
    return Estimate(float(function(x.value)), float(abs(change) * 1e3))


def _rounds(count: int, batch_size: int) -> list[range]:
    """Whole batches, and enough of them that the wait for a round's last image counts little."""
    batches = -(-count // batch_size)
    rounds = min(batches, ROUNDS, max(3, batches // 8))
    edges = [min(count, batches * i // rounds * batch_size) for i in range(rounds + 1)]
    return [range(*pair) for pair in itertools.pairwise(edges)]


def draw(
    model: ImageModel,
    decoder: Decoder,
    prompts: Sequence[Prompt | Request],
    seed: int,
    batch_size: int,
    baseline: Decoder | None = None,
    progress: Progress = None,
) -> Drawn:
    """An image for each prompt, in rounds. One batch of `baseline` is timed around each round.

    A machine's speed drifts over minutes, so each round is compared with its own neighbors.
    Pixels are not timed: they cost every method the same.
    """
    drawn = Drawn(model, len(prompts))
    one_batch = range(min(batch_size, len(prompts)))

    def seconds_an_image(which: Decoder, indices: range, keep: bool = False) -> float:
        began = time.perf_counter()
        part = prompts[indices.start : indices.stop]
        first = seed + indices.start
        report = progress if keep else None
        for result in which.stream(part, seed=first, batch_size=batch_size, progress=report):
            if result.error is not None:
                raise Fault(f"image {indices[result.index]} failed: {result.error}")
            if keep:
                drawn.add(indices[result.index], result)
        return (time.perf_counter() - began) / len(indices)

    for which in filter(None, (decoder, baseline)):  # compiles, captures and tunes off the clock
        seconds_an_image(which, one_batch)  # first, since some drafts keep their first size
        if rest := len(prompts) % len(one_batch):  # a smaller batch has a graph of its own
            seconds_an_image(which, range(rest))
    before = seconds_an_image(baseline, one_batch) if baseline else 0
    for indices in _rounds(len(prompts), batch_size):
        ours = seconds_an_image(decoder, indices, keep=True)
        drawn.seconds += ours * len(indices)
        if baseline:
            after = seconds_an_image(baseline, one_batch)
            drawn.speed_ups.append((before + after) / 2 / ours)
            before = after
    return drawn
