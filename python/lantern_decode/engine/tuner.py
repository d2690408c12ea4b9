"""Chooses the number of nodes that gives the most tokens a second."""

import math
from time import perf_counter
from typing import NamedTuple

from .runner import Runner

SIZES = (1, 2, 4, 8, 16, 32, 64)

_MARGIN = 1.05  # drafting must promise this gain, since a few timings are noisy
_PRIOR, _PRIOR_WEIGHT = 0.35, 30.0  # the yield before any is seen, and how much it counts for


class Choice(NamedTuple):
    nodes: int
    tokens_a_step: float  # expected
    gain: float  # the expected speed, as a multiple of plain decoding's


def _reach(nodes: int) -> float:
    """Accepted drafts a step grow about in proportion to this, from 2 to 64 nodes.

    So steps of every size measure one number, the *yield*: accepted drafts for a unit of reach. A
    few steps say much more about that than about each size on its own.
    """
    return math.log2(nodes) ** 1.3


class Tuner:
    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # of a step, by its nodes
        self.accepted, self.reach = _PRIOR * _PRIOR_WEIGHT, _PRIOR_WEIGHT
        self.choice = Choice(1, 1.0, 1.0)

    def record(self, nodes: int, steps: int, tokens: int) -> None:
        """`steps` counts each image's."""
        self.accepted += tokens - steps
        self.reach += steps * _reach(nodes)

    def expect(self, nodes: int) -> Choice:
        tokens = 1 + _reach(nodes) * self.accepted / self.reach
        return Choice(nodes, tokens, tokens * self.seconds[1] / self.seconds[nodes])

    def choose(self) -> None:
        best = max(map(self.expect, self.seconds), key=lambda choice: choice.gain)
        self.choice = best if best.gain >= _MARGIN else self.expect(1)

    def calibrate(self, runner: Runner, images: int) -> None:
        """Times real steps at growing sizes, until one is worse than the size before it."""
        length, counts = runner.batch.model.length, runner.counts(images)
        untimed = 0 if runner.batch.count.is_cpu else 2  # one compiles, and one records the graph
        for nodes in sorted(runner.methods):
            times = []
            for _ in range(untimed + (3 if nodes == 1 else 2)):
                began = perf_counter()
                runner.step(images, nodes)
                before, counts = counts, runner.counts(images)
                times.append(perf_counter() - began)
                whole = [new - old for old, new in zip(before, counts, strict=True) if new < length]
                self.record(nodes, len(whole), sum(whole))
            self.seconds[nodes] = min(times[untimed:])
            # Two nodes may lose to one through a fixed cost that more nodes would repay.
            if nodes > 2 and self.expect(nodes).gain < self.expect(nodes // 2).gain:
                break
        self.choose()
