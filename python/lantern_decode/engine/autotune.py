"""Finds the size of tree that gives the most tokens a second, given a function that measures."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import lantern_kernels as lk

from ..method import Method
from ..models.base import ImageModel

_MARGIN = 1.05  # drafting must promise this gain, since a few timings are noisy
_DRAFTER_MARGIN = 1.15  # and a trained drafter this much more: its acceptance is mostly a guess
_FAR_BEHIND = 0.8  # of the best gain so far: more than noise would explain
_FINALISTS = 2
_ROUNDS = 4
_PRIOR_RATES = {False: 0.35, True: 0.5}  # without a trained drafter and with one
_PRIOR_WEIGHT = 30.0  # about ten steps


class Choice(NamedTuple):
    nodes: int
    tokens_a_step: float  # expected
    gain: float  # the expected speed, as a multiple of plain decoding's
    network: bool  # whether the trained drafter is used


class Measured(NamedTuple):
    """One step of a batch."""

    seconds: float
    lengths: Sequence[int]  # the tokens that each image gained, unless its end cut the step short


Measure = Callable[[Method], Measured]


def candidates(method: Method, model: ImageModel, images: int) -> list[Method]:
    """`method` at the sizes worth timing: plain decoding first, and last the one that needs most.

    A CPU has no arithmetic to spare beyond 64 nodes over the whole batch. Elsewhere each size costs
    a graph, so there are fewer.
    """
    if model.device.type == "cpu":
        sizes = [nodes for nodes in (2, 4, 8, 16, 32, 64) if nodes * images <= 64]
    else:
        sizes = [nodes for nodes in (4, 16, 64, 128, lk.MAX_NODES) if nodes * images <= 2048]
    if not sizes and method.rule != "exact":
        sizes = [2]
    optional = method.drafter is not None and not method.kind.needs_drafter
    drafters = [None, method.drafter] if optional else [method.drafter]
    return [replace(method, nodes=1, drafter=None)] + [
        replace(method, nodes=nodes, drafter=drafter)
        for drafter in drafters
        for nodes in sizes
        if nodes <= model.length
    ]


def _growth(method: Method) -> float:
    """Accepted drafts a step grow about in proportion to this, from 2 to 64 nodes.

    So steps of every size measure one *rate*, of accepted drafts to growth. A few steps say much
    more about that than about each size on its own. Past 64 nodes acceptance nearly levels off.
    """
    doublings = math.log2(method.nodes or 1)
    return min(doublings, 6) ** 1.3 + 0.5 * max(0, doublings - 6)


def _trained(method: Method) -> bool:
    return method.drafter is not None


class Tuner:
    """Times `methods`, as `candidates` lists them. `method` is the fastest.

    Each size takes `warm_up` steps before one that can be timed.
    """

    def __init__(self, methods: Sequence[Method], measure: Measure, warm_up: int = 1) -> None:
        self.plain = methods[0]
        self.costs = {self.plain: 1.0}  # a step's time, as a multiple of a plain step's
        self.accepted = {key: rate * _PRIOR_WEIGHT for key, rate in _PRIOR_RATES.items()}
        self.growth = dict.fromkeys(_PRIOR_RATES, _PRIOR_WEIGHT)
        if len(methods) > 1:
            self._search(methods[1:], lambda method: self._time(method, measure, warm_up))
            self._confirm(measure)
        self.method = self._best(self.costs)
        if not _trained(self.method):  # a drafter that is left out does not follow the images
            self.costs = {method: x for method, x in self.costs.items() if not _trained(method)}

    @property
    def largest(self) -> Method:
        """One whose memory serves every size that may yet be chosen."""
        drafter = max(method.drafter or "" for method in self.costs) or None
        return replace(self.plain, nodes=max(m.nodes or 1 for m in self.costs), drafter=drafter)

    def record(self, method: Method, steps: int, tokens: int) -> None:
        """`steps` counts each image's."""
        self.accepted[_trained(method)] += tokens - steps
        self.growth[_trained(method)] += steps * _growth(method)

    def revise(self) -> None:
        """Chooses again, from all that has been recorded."""
        self.method = self._best(self.costs)

    def expect(self, method: Method) -> Choice:
        trained = _trained(method)
        nodes = method.nodes or 1
        tokens = min(nodes, 1 + _growth(method) * self.accepted[trained] / self.growth[trained])
        cost = max(1.0, self.costs[method])  # less than a plain step's is noise
        return Choice(nodes, tokens, tokens / cost, trained)

    def _gain(self, method: Method) -> float:
        return self.expect(method).gain

    def _ranked(self, methods: Iterable[Method]) -> list[Method]:
        """Those that draft, best first."""
        drafting = [method for method in methods if method != self.plain]
        return sorted(drafting, key=lambda m: -self._gain(m) / _DRAFTER_MARGIN ** _trained(m))

    def _pays(self, method: Method, margin: float) -> bool:
        """A relaxed rule acts only on drafts, so it has them even where they are slower."""
        return method.rule != "exact" or self._gain(method) >= margin

    def _best(self, methods: Iterable[Method]) -> Method:
        return next((m for m in self._ranked(methods) if self._pays(m, _MARGIN)), self.plain)

    def _time(self, method: Method, measure: Measure, warm_up: int) -> float:
        steps = [measure(method) for _ in range(warm_up + 1)]
        for step in steps[1:]:  # the first drafts from what a smaller size left
            self.record(method, len(step.lengths), sum(step.lengths))
        return min(step.seconds for step in steps)

    def _search(self, methods: Sequence[Method], time: Callable[[Method], float]) -> None:
        plain = time(self.plain)

        def climb(sizes: Iterable[Method]) -> None:
            """Tries growing sizes, until one is far behind and is not catching up."""
            last = 0.0
            for method in sizes:
                self.costs[method] = time(method) / plain
                gain = self._gain(method)
                catching_up = _trained(method) and gain > last  # more nodes spread its fixed cost
                if gain < _FAR_BEHIND * max(map(self._gain, self.costs)) and not catching_up:
                    return
                last = gain

        climb(method for method in methods if not _trained(method))
        # A trained drafter adds a fixed cost. So it does not pay where drafts lose without it, and
        # it is not at its best with fewer nodes than they are.
        best = next(iter(self._ranked(self.costs)), self.plain)
        if self._gain(best) >= 1:
            climb(m for m in methods if _trained(m) and (m.nodes or 1) >= (best.nodes or 1))

    def _confirm(self, measure: Measure) -> None:
        """Keeps only the best sizes, and times them again, interleaved with plain steps.

        A machine's speed drifts, so the best of the first timings is often just the luckiest.
        Interleaving disturbs a drafter's memory, so these steps say nothing of acceptance.
        """
        finalists = [m for m in self._ranked(self.costs) if self._pays(m, 1)][:_FINALISTS]
        rounds = [
            {method: measure(method).seconds for method in (self.plain, *finalists)}
            for _ in range(_ROUNDS if finalists else 0)
        ]
        self.costs = {self.plain: 1.0} | {
            method: statistics.median(times[method] / times[self.plain] for times in rounds)
            for method in finalists
        }
