"""Which request sits in which place. A finished image's place is refilled at once."""

import collections
import itertools
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

import lantern_kernels as lk

from ..models.base import ImageModel
from .batch import Batch
from .guidance import Guidance
from .request import Request, kept_tokens
from .result import Result
from .runner import Runner, Size
from .step import Method, prefill
from .tuner import Tuner, usable_on_a_cpu

_LOG = logging.getLogger("lantern_decode")
_MOST_STEPS = 32  # between two looks at the batch, so that progress shows
_FAULTS = {
    lk.Status.BAD_TREE: "the drafter proposed an invalid tree",
    lk.Status.BAD_TOKEN: "the drafter proposed a token outside the vocabulary",
    lk.Status.BAD_LOGITS: "the weights may overflow their dtype",
}


class Job(NamedTuple):
    number: int  # its place in the input
    request: Request  # complete and checked


class _Ready(NamedTuple):
    """A job whose prompt has been read, and that waits for a place."""

    job: Job
    batch: Batch
    place: int
    prompt_slots: int


def failure(job: Job, error: str) -> Result:
    assert job.request.seed is not None
    return Result(job.request.prompt, job.request.seed, [], 0, 0, index=job.number, error=error)


def _result(job: Job, batch: Batch, place: int, log_probs: bool) -> Result:
    if code := int(batch.status[place]):
        status = lk.Status(code)
        cause = _FAULTS.get(status, "a setting is out of range")
        return failure(job, f"seed {job.request.seed} ended in {status.name}; {cause}")
    kept, nodes = len(kept_tokens(job.request)), list[list[int]]()
    for node in batch.path[place, kept:].tolist():
        if node == 0:
            nodes.append([])
        nodes[-1].append(node)
    assert job.request.seed is not None
    return Result(
        job.request.prompt, job.request.seed, batch.tokens[place].tolist(), len(nodes),
        int(batch.relaxed[place]), batch.model, index=job.number, nodes=nodes,
        log_probs=batch.log_probs[place, kept:-1].tolist() if log_probs else None,
    )  # fmt: skip


class Scheduler:
    """Serves one stream of requests. The images in progress always fill the first places.

    Prompts are read a batch at a time, ahead of need: a pass for each would cost as much as many
    steps. `runner` is one that an earlier stream left, and `tuners` outlives this stream.
    """

    def __init__(
        self,
        model: ImageModel,
        methods: Mapping[Size, Method],
        places: int,
        runner: Runner | None,
        tuners: dict[object, Tuner],
    ) -> None:
        self.model, self.methods, self.places = model, methods, places
        self.runner, self.tuners = runner, tuners
        self.tuner: Tuner | None = None
        self.tunes = len(methods) > 1
        # Whether every size draws the same image. Coarser rounding lets the size show.
        self.any_size = self.largest.drafter.shares_noise and model.dtype == torch.float32
        self.ready: collections.deque[_Ready] = collections.deque()
        self.seated: list[Job] = []
        self.reported = 0  # of the seated images' tokens

    @property
    def largest(self) -> Method:
        return self.methods[max(self.methods)]

    @property
    def wants_jobs(self) -> bool:
        return not self.ready and len(self.seated) < self.places

    @property
    def busy(self) -> bool:
        return bool(self.ready or self.seated)

    def add(self, jobs: Sequence[Job]) -> None:
        """Reads their prompts. Jobs whose prefixes are equally long share a pass."""
        guided = any(job.request.cfg_scale != 1 for job in jobs)
        guidance = (
            self.runner.batch.guidance if self.runner and not guided else Guidance(1 + guided)
        )
        if jobs and self.tunes and self.tuner is None:
            self._plan(len(jobs), guidance)

        def kept(job: Job) -> int:
            return len(kept_tokens(job.request))

        for _, alike in itertools.groupby(sorted(jobs, key=kept), kept):
            group = list(alike)
            batch, slots = prefill(self.model, guidance, [j.request for j in group], self.largest)
            self.ready += [_Ready(job, batch, place, slots) for place, job in enumerate(group)]

    def _tuner_key(self, images: int, guidance: Guidance) -> object:
        """Under shared noise each batch size gets its own choice. Otherwise a decoder keeps one."""
        return ((images - 1).bit_length(), guidance) if self.largest.drafter.shares_noise else None

    def _plan(self, images: int, guidance: Guidance) -> None:
        """Takes an earlier stream's choice, and on a CPU drops the sizes that will not be used."""
        self.tuner = self.tuners.get(self._tuner_key(images, guidance))
        if self.model.device.type == "cpu":  # elsewhere a new runner would cost new graphs
            sizes = usable_on_a_cpu(self.methods, images, self.tuner)
            self.methods = {size: self.methods[size] for size in sizes}
            if self.runner is not None and self.runner.methods.keys() != self.methods.keys():
                self.runner = None

    def _fits(self, ready: _Ready) -> bool:
        """Whether the runner can take this job, and as many more as could follow it."""
        runner, wanted = self.runner, min(self.places, len(self.seated) + len(self.ready))
        return (
            runner is not None
            and runner.batch.guidance == ready.batch.guidance
            and runner.prompt_slots >= ready.prompt_slots
            and runner.batch.size >= wanted
        )

    def _grow(self) -> None:
        places = min(self.places, len(self.ready))
        slots = max(ready.prompt_slots for ready in self.ready)
        if not self.model.labels:
            slots = -(-slots // 128) * 128  # so that most later prompts fit
        if self.runner is not None:
            places, slots = (
                max(places, self.runner.batch.size),
                max(slots, self.runner.prompt_slots),
            )
        self.runner = None  # its cache must go before the next comes
        self.runner = Runner(self.model, self.methods, self.ready[0].batch.guidance, places, slots)

    def seat(self) -> None:
        """Fills the free places. A job that needs more memory waits until all places are free."""
        if self.ready and not self.seated and not all(map(self._fits, self.ready)):
            self._grow()
        newcomers = []
        while self.ready and len(self.seated) < self.places and self._fits(self.ready[0]):
            assert self.runner is not None
            ready = self.ready.popleft()
            self.runner.batch.take(len(self.seated), ready.batch, ready.place)
            self.seated.append(ready.job)
            newcomers.append(ready)
        if newcomers and self.tunes and self.tuner is None:
            self._tune(newcomers)

    def _tune(self, first: Sequence[_Ready]) -> None:
        assert self.runner is not None
        batch, tuner = self.runner.batch, Tuner()
        tuner.calibrate(self.runner, len(first))
        self.tuner = self.tuners[self._tuner_key(len(first), batch.guidance)] = tuner
        nodes, tokens, gain, network = tuner.expect(tuner.size)
        _LOG.info("nodes: %d, for about %.1f tokens a step, gain %.2f", nodes, tokens, gain)
        if nodes == 1 and not isinstance(self.largest.rule, lk.Exact):
            message = "no draft is faster here, so the rule has no effect; --nodes sets a size"
            warnings.warn(message, stacklevel=1)
        if network or not self.any_size:  # the network has missed steps, or the sizes showed
            for place, ready in enumerate(first):
                batch.take(place, ready.batch, ready.place)

    def advance(self) -> tuple[list[Result], int]:
        """Steps until an image may be finished. Returns those that are, and the new tokens."""
        assert self.runner is not None
        runner, length, images = self.runner, self.model.length, len(self.seated)
        size = self.tuner.size if self.tuner else max(self.methods)
        before, longest = runner.counts(images), self.methods[size].drafter.longest
        steps = min(_MOST_STEPS, -(-(length - max(before)) // longest))  # so that none is wasted
        for _ in range(steps):
            runner.step(images, size)
        counts = runner.counts(images)

        finished = [place for place in range(images) if counts[place] == length]
        log_probs = self.largest.log_probs
        results = [_result(self.seated[i], runner.batch, i, log_probs) for i in finished]
        for place in reversed(finished):  # the last image moves into the gap
            last = self.seated.pop()
            if place < len(self.seated):
                self.seated[place] = last
                runner.batch.take(place, runner.batch, len(self.seated))

        if self.tuner and self.any_size and not any(r.error for r in results):
            self.tuner.record(size, steps * images, sum(counts) - sum(before))
            if finished:  # an image's rows differ, so a part of one would mislead
                self.tuner.revise()
        fresh, self.reported = sum(counts) - self.reported, sum(counts) - length * len(finished)
        return results, fresh
