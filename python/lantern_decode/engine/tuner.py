"""Chooses the number of nodes that gives the most tokens a second."""

import math
import statistics
from collections.abc import Iterable
from time import perf_counter
from typing import NamedTuple

import torch

from .runner import Runner, Size

_PLAIN = Size(1, False)
_MARGIN = 1.05  # drafting must promise this gain, since a few timings are noisy
_NETWORK_MARGIN = 1.15  # and a network this much more, since its yield is still mostly a guess
_FAR_BEHIND = 0.8  # of the best gain so far: more than noise would explain
_CPU_NODES = 64  # in a step, over all its images. A CPU has no arithmetic to spare beyond them
_FINALISTS, _TURNS = 2, 4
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


def usable_on_a_cpu(sizes: Iterable[Size], images: int, tuner: "Tuner | None") -> list[Size]:
    """Those that a CPU may yet use. Memory for the others would slow even its plain steps."""
    most = Size(max(1, _CPU_NODES // images), True)
    if tuner is not None:
        most = Size(max(tuner.candidates).nodes, tuner.size.network)
    return [size for size in sizes if size.nodes <= most.nodes and size.network <= most.network]


def _seconds(runner: Runner, images: int, size: Size) -> float:
    began = perf_counter()
    runner.step(images, size)
    runner.counts(images)  # waits for the device
    return perf_counter() - began


class Tuner:
    def __init__(self) -> None:
        self.costs = {_PLAIN: 1.0}  # a step's time, as a multiple of a plain step's
        self.accepted = {network: x * _FIRST_REACH for network, x in _FIRST_YIELDS.items()}
        self.reach = dict.fromkeys(_FIRST_YIELDS, _FIRST_REACH)
        self.size = _PLAIN

    def record(self, size: Size, steps: int, tokens: int) -> None:
        """`steps` counts each image's."""
        self.accepted[size.network] += tokens - steps
        self.reach[size.network] += steps * _reach(size.nodes)

    def expect(self, size: Size) -> Choice:
        tokens = 1 + _reach(size.nodes) * self.accepted[size.network] / self.reach[size.network]
        return Choice(size.nodes, tokens, tokens / self.costs[size], size.network)

    def _gain(self, size: Size) -> float:
        return self.expect(size).gain

    def _ranked(self, sizes: Iterable[Size]) -> list[Size]:
        return sorted(sizes, key=lambda size: -self._gain(size) / _NETWORK_MARGIN**size.network)

    def _choose(self, sizes: Iterable[Size]) -> None:
        best = self._ranked(sizes)[0]
        self.size = best if self._gain(best) >= _MARGIN else _PLAIN

    @property
    def candidates(self) -> list[Size]:
        """A network that was left out stays out: it has not read the images in progress."""
        return [size for size in self.costs if size.network <= self.size.network]

    def revise(self) -> None:
        self._choose(self.candidates)

    def _try(self, runner: Runner, images: int, size: Size) -> float:
        """The least seconds of a few steps. On a GPU, one compiles and one records the graph."""
        length, counts, least = runner.batch.model.length, runner.counts(images), math.inf
        for step in range(2 if runner.batch.count.is_cpu else 4):
            least = min(least, _seconds(runner, images, size))
            before, counts = counts, runner.counts(images)
            uncut = [new - old for old, new in zip(before, counts, strict=True) if new < length]
            if step:  # the first drafts from what a smaller size left, and so yields too little
                self.record(size, len(uncut), sum(uncut))
        return least

    def _climb(self, runner: Runner, images: int, sizes: Iterable[Size], plain: float) -> None:
        """Tries growing sizes, until one is far behind and is not catching up."""
        last = 0.0
        for size in sorted(sizes):
            self.costs[size] = self._try(runner, images, size) / plain
            gain = self._gain(size)
            catching_up = size.network and gain > last  # more nodes spread its fixed cost
            if gain < _FAR_BEHIND * max(map(self._gain, self.costs)) and not catching_up:
                return
            last = gain

    def _confirm(self, runner: Runner, images: int) -> None:
        """Keeps only the best sizes, and times them again in turns with plain steps.

        A machine's speed drifts, so the best of the first timings is often just the luckiest.
        Taking turns disturbs a drafter's memory, so these steps do not count toward the yield.
        """
        ahead = [size for size in self._ranked(self.costs) if self._gain(size) > 1][:_FINALISTS]
        turns = [
            {size: _seconds(runner, images, size) for size in (_PLAIN, *ahead)}
            for _ in range(_TURNS if ahead else 0)
        ]
        self.costs = {_PLAIN: 1.0} | {
            size: statistics.median(turn[size] / turn[_PLAIN] for turn in turns) for size in ahead
        }

    def calibrate(self, runner: Runner, images: int) -> None:
        """Takes real steps with the images in the first places."""
        if not (sizes := runner.methods.keys() - {_PLAIN}):
            return
        plain = self._try(runner, images, _PLAIN)
        self._climb(runner, images, (s for s in sizes if not s.network), plain)
        # A network adds a fixed cost. So it does not pay where drafts lose without it, and it is
        # not at its best with fewer nodes than they are.
        best = max(self.costs.keys() - {_PLAIN}, key=self._gain, default=_PLAIN)
        if self._gain(best) >= 1:
            self._climb(runner, images, (s for s in sizes if s.network and s > best), plain)
        self._confirm(runner, images)
        self._choose(self.costs)
