"""Chooses the number of nodes that gives the most tokens a second."""

import math
from collections.abc import Iterable
from time import perf_counter
from typing import NamedTuple

import torch

from .runner import Runner, Size

_PLAIN = Size(1, False)
_MARGIN = 1.05  # drafting must promise this gain, since a few timings are noisy
_NETWORK_MARGIN = 1.15  # and a network this much more, since its yield is still mostly a guess
_BEYOND_NOISE = 0.6  # below this gain, more timings would not rescue a size
_COSTLY = 0.8  # below this gain without a network, arithmetic is the limit and more nodes lose
_HOPELESS = 0.9  # below this gain without a network, one would not make up the difference
_FIRST_YIELDS = {False: 0.35, True: 0.5}  # guesses, without a network and with one
_FIRST_REACH = 30.0  # how much those guesses count for: about ten steps


class Choice(NamedTuple):
    nodes: int
    tokens_a_step: float  # expected
    gain: float  # the expected speed, as a multiple of plain decoding's
    network: bool  # whether the trained drafter is used


def node_counts(device: torch.device) -> tuple[int, ...]:
    """Those to choose among. Elsewhere than on a CPU each costs a graph, so there are fewer."""
    return (1, 2, 4, 8, 16, 32, 64) if device.type == "cpu" else (1, 4, 16, 64)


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

    def _choose(self, sizes: Iterable[Size]) -> None:
        best = max(sizes, key=lambda size: self._gain(size) / _NETWORK_MARGIN**size.network)
        self.size = best if self._gain(best) >= _MARGIN else _PLAIN

    def revise(self) -> None:
        """A network that was left out stays out: it has not read the images in progress."""
        self._choose(size for size in self.seconds if size.network <= self.size.network)

    def _time(self, runner: Runner, images: int, size: Size) -> None:
        """Takes the best of four steps. On a GPU, one compiles and one records the graph."""
        length, counts = runner.batch.model.length, runner.counts(images)
        for step in range(4):
            began = perf_counter()
            runner.step(images, size)
            before, counts = counts, runner.counts(images)
            self.seconds[size] = min(self.seconds.get(size, math.inf), perf_counter() - began)
            uncut = [new - old for old, new in zip(before, counts, strict=True) if new < length]
            self.record(size, len(uncut), sum(uncut))
            if step and runner.batch.count.is_cpu and self._gain(size) < _BEYOND_NOISE:
                return

    def _climb(self, runner: Runner, images: int, sizes: Iterable[Size]) -> None:
        """Times growing sizes, until one is worse than the size before it."""
        last = None
        for size in sorted(sizes):
            self._time(runner, images, size)
            if last and self._gain(size) < self._gain(last):
                return
            if not size.network and self._gain(size) < _COSTLY:
                return
            last = size

    def calibrate(self, runner: Runner, images: int) -> None:
        """Takes real steps with the images in the first places."""
        self._time(runner, images, _PLAIN)
        self._climb(runner, images, (s for s in runner.methods if s != _PLAIN and not s.network))
        # A network adds a fixed cost, so it is not at its best with fewer nodes than do without it.
        best = max(self.seconds.keys() - {_PLAIN}, key=self._gain, default=_PLAIN)
        if self._gain(best) >= _HOPELESS:
            self._climb(runner, images, (s for s in runner.methods if s.network and s > best))
        self._choose(self.seconds)
