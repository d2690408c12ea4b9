"""Chooses the number of nodes that gives the most tokens a second."""

import math
from time import perf_counter
from typing import NamedTuple

from .runner import Runner, Size

NODES = (1, 2, 4, 8, 16, 32, 64)  # the sizes to choose among

_PLAIN = Size(1, False)
_MARGIN = 1.05  # drafting must promise this gain, since a few timings are noisy
_HOPELESS = 0.9  # below this gain without a network, one would not make up the difference
_FIRST_YIELDS = {False: 0.35, True: 0.5}  # guesses, without a network and with one
_FIRST_REACH = 30.0  # how much those guesses count for: about ten steps


class Choice(NamedTuple):
    nodes: int
    tokens_a_step: float  # expected
    gain: float  # the expected speed, as a multiple of plain decoding's
    network: bool  # whether the trained drafter is used


def _reach(nodes: int) -> float:
    """Accepted drafts a step grow about in proportion to this, from 2 to 64 nodes.

    So steps of every size measure one number, the *yield*: accepted drafts for a unit of reach. A
    few steps say much more about that than about each size on its own.
    """
    return math.log2(nodes) ** 1.3


class Tuner:
    def __init__(self) -> None:
        self.seconds: dict[Size, float] = {}  # of a step
        self.accepted = {network: x * _FIRST_REACH for network, x in _FIRST_YIELDS.items()}
        self.reach = dict.fromkeys(_FIRST_YIELDS, _FIRST_REACH)
        self.size = _PLAIN

    def record(self, size: Size, steps: int, tokens: int) -> None:
        """`steps` counts each image's."""
        self.accepted[size.network] += tokens - steps
        self.reach[size.network] += steps * _reach(size.nodes)

    def expect(self, size: Size) -> Choice:
        tokens = 1 + _reach(size.nodes) * self.accepted[size.network] / self.reach[size.network]
        gain = tokens * self.seconds[_PLAIN] / self.seconds[size]
        return Choice(size.nodes, tokens, gain, size.network)

    def _gain(self, size: Size) -> float:
        return self.expect(size).gain

    def choose(self) -> None:
        best = max(self.seconds, key=self._gain)
        self.size = best if self._gain(best) >= _MARGIN else _PLAIN

    def _time(self, runner: Runner, images: int, size: Size, steps: int) -> None:
        length, counts, times = runner.batch.model.length, runner.counts(images), []
        untimed = 0 if runner.batch.count.is_cpu else 2  # one compiles, and one records the graph
        for _ in range(untimed + steps):
            began = perf_counter()
            runner.step(images, size)
            before, counts = counts, runner.counts(images)
            times.append(perf_counter() - began)
            uncut = [new - old for old, new in zip(before, counts, strict=True) if new < length]
            self.record(size, len(uncut), sum(uncut))
        self.seconds[size] = min(times[untimed:])

    def calibrate(self, runner: Runner, images: int) -> None:
        """Times real steps at growing sizes, until one is worse than the size before it."""
        self._time(runner, images, _PLAIN, 3)
        for network in (False, True):
            gains: list[float] = []
            for size in sorted(s for s in runner.methods if s.network == network and s.nodes > 1):
                self._time(runner, images, size, 2)
                # Two nodes may lose to one through a fixed cost that more nodes would repay.
                if gains and self._gain(size) < self._gain(size._replace(nodes=size.nodes // 2)):
                    break
                gains.append(self._gain(size))
            if gains and max(gains) < _HOPELESS:
                break
        self.choose()
