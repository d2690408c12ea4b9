"""The decoding loop: prefill what has arrived, admit it, step, and retire what has finished."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from time import perf_counter

import lantern_kernels as lk

from ..method import Method
from ..models.base import Prefix
from ..models.stack import fixed_weights
from . import autotune
from .autotune import Measured, Tuner
from .request import ENVIRONMENT_ERRORS, Job, kept_tokens
from .result import Result, failure
from .runner import Runner
from .scheduler import Scheduler

_LOG = logging.getLogger("lantern_decode")


def size_class(images: int) -> int:
    """Batches up to the same power of two share a tuner."""
    return (images - 1).bit_length()


class Loop:
    """Runs the runner's own method or, with `tuners`, whichever smaller size is fastest.

    `tuners` has one for each `size_class` that has been timed, and outlives the loop.
    """

    def __init__(self, runner: Runner, batch_size: int, tuners: dict[int, Tuner] | None) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner, batch_size)
        self.tuners = tuners
        self.reported = 0  # of the running images' tokens
        # A user's own draft, rule or model might swap weights in the middle of a step.
        self.only_our_code = (
            isinstance(runner.method.draft, str)
            and isinstance(runner.rule, lk.Rule)
            and runner.model.batch_invariant
        )

    def add(self, jobs: Sequence[Job]) -> list[Result]:
        """Prefills checked jobs. Returns the results of those whose prompts the model fails on.

        Jobs with equally many kept tokens share a pass, since one for each would cost many steps.
        """

        def kept(job: Job) -> int:
            return len(kept_tokens(job.request))

        failed: list[Result] = []
        for _, alike in itertools.groupby(sorted(jobs, key=kept), kept):
            group = list(alike)
            prefix = self._condition(group)
            if isinstance(prefix, Exception):
                alone = [(job, self._condition([job])) for job in group]
                failed += [failure(job, x) for job, x in alone if isinstance(x, Exception)]
                for job, prefix in alone:
                    if not isinstance(prefix, Exception):
                        self.scheduler.waiting += self.runner.prefill([job], prefix)
            else:
                self.scheduler.waiting += self.runner.prefill(group, prefix)
        return failed

    def _condition(self, jobs: Sequence[Job]) -> Prefix | Exception:
        prompts = [job.request.prompt for job in jobs]
        negatives = [job.request.negative_prompt for job in jobs]
        try:
            return self.runner.model.condition(prompts, negatives)
        except ENVIRONMENT_ERRORS:
            raise
        except Exception as error:
            return error

    def _measure(self, method: Method) -> Measured:
        images = len(self.scheduler.running)
        before = self.runner.counts(images)
        began = perf_counter()
        self.runner.step(images, method)
        after = self.runner.counts(images)
        seconds = perf_counter() - began
        pairs = zip(before, after, strict=True)
        length = self.runner.model.length
        return Measured(seconds, [new - old for old, new in pairs if new < length])

    def tuner(self, images: int) -> Tuner:
        """The one for batches of `images`. A new one times real steps of the running images."""
        assert self.tuners is not None
        if size_class(images) not in self.tuners:
            model = self.runner.model
            methods = autotune.candidates(self.runner.method, model, 1 << size_class(images))
            warm_up = 1 if model.device.type == "cpu" else 3  # to compile, and to record a graph
            tuner = Tuner(methods, self._measure, warm_up)
            nodes, tokens, gain, _ = tuner.expect(tuner.method)
            _LOG.info("nodes: %d, for about %.1f tokens a step, gain %.2f", nodes, tokens, gain)
            self.tuners[size_class(images)] = tuner
        return self.tuners[size_class(images)]

    def advance(self, most_steps: int, tune_for: int | None = None) -> tuple[list[Result], int]:
        """Steps until an image may be finished. Returns those that are, and the new tokens.

        The size is the one for `tune_for` images, by default for those that are running.
        """
        runner = self.runner
        length = runner.model.length
        self.scheduler.admit()
        running = self.scheduler.running
        images = len(running)
        tuner = None if self.tuners is None else self.tuner(tune_for or images)
        method = tuner.method if tuner else runner.method

        before = runner.counts(images)
        fewest = -(-(length - max(before)) // runner.drafter(method).longest)
        steps = min(most_steps, fewest)  # so that none is wasted
        with fixed_weights() if self.only_our_code else contextlib.nullcontext():
            runner.step(images, method, steps)
        after = runner.counts(images)
        results = [runner.result(running[i], i) for i in range(images) if after[i] == length]
        self.scheduler.retire({result.index for result in results})

        if tuner and not any(result.error for result in results):
            tuner.record(method, steps * images, sum(after) - sum(before))
            # Choose again only when an image finishes: acceptance varies from top to bottom, so
            # part of an image gives a biased estimate.
            if results:
                tuner.revise()
        tokens = sum(after) - self.reported
        self.reported = sum(after) - length * len(results)
        return results, tokens
