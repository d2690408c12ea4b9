"""The public face of the engine."""

import contextlib
import dataclasses
import functools
import itertools
import secrets
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import lantern_kernels as lk

from . import drafters
from .engine import autotune
from .engine import request as requests
from .engine.autotune import Choice, Tuner
from .engine.drafter import Drafter
from .engine.guard import check_kernels
from .engine.loop import Loop, size_class
from .engine.memory import default_batch_size
from .engine.own_rule import OwnRule
from .engine.request import Job, Request
from .engine.result import Result, failure, finished
from .engine.runner import Runner
from .errors import BadType, BadValue
from .method import Method
from .models.base import ImageModel, Prompt
from .models.eagle import Eagle
from .serving import Server

Seed = int | Sequence[int] | None
Progress = Callable[[int], object]

_MOST_IMAGES = 2**16  # in a batch
_MOST_STEPS = 32  # between two looks at a stream's batch, so that progress shows
_SEED_COUNT = "seed must be one 64-bit integer, or one for each prompt"


class _Read(NamedTuple):
    jobs: list[Job]
    more: bool  # whether the input may hold others
    error: Exception | None = None  # what the input raised


def _silent(tokens: int) -> None:
    return


def _warn_of(method: Method) -> None:
    """Both need the draft to be asked for. As defaults, `Method.checked` refuses them."""
    if method.rule != "exact" and method.nodes == 1:
        warnings.warn("with 1 node there are no drafts, so the rule has no effect", stacklevel=3)
    elif method.rule_name == "lantern" and method.kind.sampled:
        warnings.warn(
            f"the {method.draft} draft samples its drafts, so the lantern rule distorts far more "
            "than its delta suggests; the bounded rule (BoundedTV) keeps within delta",
            stacklevel=3,
        )


class Decoder:
    """Generates images from `model`. The defaults are lossless. Threads may share a decoder.

    Args:
        drafter: a trained drafter, from `load_drafter`.
        method: the draft, the rule and their settings.
        draft, nodes, rule, tree, window, depth, beam: `Method`'s, in place of `method`.
        cfg_scale, top_k: by default the model's, which docs/models.md lists.
        log_probs: whether results hold their tokens' log-probabilities.
    """

    def __init__(
        self,
        model: ImageModel,
        drafter: Eagle | None = None,
        *,
        method: Method | None = None,
        draft: str | Drafter | None = None,
        nodes: int | str = "auto",
        rule: str | lk.Rule | OwnRule | None = None,
        cfg_scale: float | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        tree: Sequence[Sequence[int]] | None = None,
        window: int | None = None,
        depth: int | None = None,
        beam: int | None = None,
        log_probs: bool = False,
    ) -> None:
        if not isinstance(model, ImageModel):
            raise BadType(f"model must be an ImageModel, not a {type(model).__name__}")
        settings: dict[str, Any] = {"draft": draft, "rule": rule, "nodes": nodes, "tree": tree}
        by_keywords = Method(window=window, depth=depth, beam=beam, **settings)
        if method is None:
            method = by_keywords
        elif not isinstance(method, Method) or by_keywords != Method():
            raise BadType("give a Method as method, or its settings as keywords, and not both")
        if drafter is None and method.drafter is not None:
            raise BadValue("the method has a trained drafter, so give the decoder that drafter")
        if drafter is not None and method.drafter is None:
            method = dataclasses.replace(method, drafter="trained")
        self.method = method.checked()
        self.draft = self.method.draft_name
        _warn_of(self.method)

        given = {"cfg_scale": cfg_scale, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        usual = {"cfg_scale": model.cfg_scale, "temperature": 1, "top_k": model.top_k, "top_p": 1}
        self._sampling = usual | requests.check_sampling(given)
        self._model = model
        self._eagle = drafter
        self._log_probs = log_probs
        self._lock = threading.RLock()
        self._weights: object = None
        self._follow_the_weights()
        if not isinstance(self.method.draft, str):
            drafters.build(model, drafter, self.method)  # a broken one is refused at once

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own cache and graphs."""
        return self.__dict__ | {"_runner": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())

    def _follow_the_weights(self) -> None:
        """After `model.to`, the cache, the graphs, the timings and the table are out of date."""
        if self._eagle is not None:
            drafters.check_draft_model(self._eagle, self._model)
        parameters = [*self._model.parameters(), *(self._eagle.parameters() if self._eagle else ())]
        weights = (self._model.dtype, self._model.device, [x.data_ptr() for x in parameters])
        if weights != self._weights:
            check_kernels(self._model, proximity=self.method.pools)
            self._rule = self.method.resolved(self._model, 1).build_rule(self._model)
            self._tuners: dict[int, Tuner] = {}
            self._runner: Runner | None = None  # the one that the last call left
            self._weights = weights

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """The engine runs alike whatever modes the caller is in. Never held across a yield."""
        device = self._model.device
        if device.type == "meta":
            raise BadValue("the model is on the meta device, which holds no weights")
        autocast = torch.autocast(device.type, enabled=False)
        # A new thread is on GPU 0, and switching back to it after a launch would take memory there.
        current = torch.cuda.device(device if device.type == "cuda" else -1)
        with self._lock, torch.inference_mode(), autocast, current:
            yield

    def _new_runner(self, method: Method) -> Runner:
        build = functools.partial(drafters.build, self._model, self._eagle)
        return Runner(self._model, method, build, self._rule, self._log_probs)

    @contextlib.contextmanager
    def _loop(self, batch_size: int, *, varies: bool = False) -> Iterator[Loop]:
        """It borrows the idle runner, so calls that overlap never share a cache.

        With `varies`, the batch may run at any size up to `batch_size`.
        """
        with self._lock:
            self._follow_the_weights()
            weights = self._weights
            method = self.method.resolved(self._model, batch_size)
            timed = method.draft == "recall" and method.nodes is None
            if timed and not varies and size_class(batch_size) in self._tuners:
                method = self._tuners[size_class(batch_size)].largest  # less memory is faster
            elif timed:
                method = autotune.candidates(method, self._model, 1 if varies else batch_size)[-1]
            runner = self._runner
            self._runner = None
            if runner is None or runner.method != method:
                runner = self._new_runner(method)
        try:
            yield Loop(runner, batch_size, self._tuners if timed else None)
        finally:
            if self._weights is weights:
                self._runner = runner

    def _batch_size(self, given: int | None) -> int:
        if given is None:
            return default_batch_size(self._model)
        return requests.integer("batch_size", given, 1, _MOST_IMAGES)

    def _job_maker(self, seed: Seed) -> Callable[[int, Prompt | Request], Job]:
        seeds = np.asarray(secrets.randbits(62) if seed is None else seed, dtype=object).tolist()
        if not isinstance(seeds, list):
            requests.check_seed(seeds)

        def job(number: int, item: Prompt | Request) -> Job:
            if isinstance(seeds, list) and number >= len(seeds):
                raise BadValue(_SEED_COUNT)
            seed = seeds[number] if isinstance(seeds, list) else seeds + number
            request = item if isinstance(item, Request) else Request(item)
            return Job(number, requests.complete(request, self._sampling | {"seed": seed}))

        return job

    def _jobs(self, given: Iterable[Prompt | Request], seed: Seed) -> Iterator[Job]:
        if isinstance(given, (str, Request)) or not isinstance(given, Iterable):
            raise BadType(f"prompts must be a list, such as [{given!r}]")
        return itertools.starmap(self._job_maker(seed), enumerate(given))

    def _refusal(self, job: Job) -> Result | None:
        try:
            with self._lock:  # this may load a text encoder
                requests.check(job.request, self._model)
        except requests.ENVIRONMENT_ERRORS:
            raise
        except Exception as error:
            return failure(job, error)
        return None

    def _without_decoding(self, job: Job) -> Result | None:
        """The result of a request that is invalid, or whose prefix is a whole image."""
        refusal = self._refusal(job)
        kept = requests.kept_tokens(job.request)
        if refusal or len(kept) < self._model.length:
            return refusal
        return finished(job, self._model, kept, [], 0, [] if self._log_probs else None)

    def _read(
        self, jobs: Iterator[Job], count: int, progress: Progress
    ) -> Generator[Result, None, _Read]:
        """Takes up to `count` jobs to decode, and yields the results of those that need none."""
        taken: list[Job] = []
        while len(taken) < count:
            try:
                job = next(jobs)
            except StopIteration:
                return _Read(taken, more=False)
            except Exception as error:  # the images that were asked for still come first
                return _Read(taken, more=False, error=error)
            if result := self._without_decoding(job):
                progress(self._model.length)
                yield result
            else:
                taken.append(job)
        return _Read(taken, more=True)

    def _run(self, jobs: Iterator[Job], batch_size: int, progress: Progress) -> Iterator[Result]:
        arrived, more, error = yield from self._read(jobs, batch_size, progress)
        batch_size = len(arrived)  # fewer only if they are all
        with self._loop(max(1, batch_size)) as loop:
            while arrived or loop.scheduler.busy:
                with self._working():
                    results = loop.add(arrived)
                    tokens = len(results) * self._model.length
                    if loop.scheduler.busy and not (more and loop.scheduler.wants_jobs):
                        done, new = loop.advance(_MOST_STEPS, tune_for=batch_size)
                        results += done
                        tokens += new
                progress(tokens)
                yield from results
                arrived = []
                if more and loop.scheduler.wants_jobs:
                    arrived, more, error = yield from self._read(jobs, batch_size, progress)
        if error is not None:
            raise error

    def stream(
        self,
        requests: Iterable[Prompt | Request],
        *,
        batch_size: int | None = None,
        seed: Seed = 0,
        progress: Progress | None = None,
    ) -> Iterator[Result]:
        """Yields each image as it finishes. `requests` is read lazily, a batch at a time.

        A request that is invalid or faults gives a result with an `error`, and the others go on.
        Request i has its own seed, or else `seed` + i, or `seed[i]`; None draws one at random.
        `batch_size` is by default 8, or what fits the device's total memory if that is less.
        `progress` is called with each count of new tokens.
        """
        jobs = self._jobs(requests, seed)
        return self._run(jobs, self._batch_size(batch_size), progress or _silent)

    def generate(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        seed: Seed = 0,
        batch_size: int | None = None,
        progress: Progress | None = None,
    ) -> list[Result]:
        """`stream`'s results in the order of `prompts`. An error in one raises ValueError."""
        jobs = self._checked(prompts, seed)
        if np.asarray(seed, dtype=object).shape not in ((), (len(jobs),)):
            raise BadValue(_SEED_COUNT)
        results = []
        for result in self._run(iter(jobs), self._batch_size(batch_size), progress or _silent):
            if result.error is not None:
                raise BadValue(result.error)
            results.append(result)
        return sorted(results, key=lambda result: result.index)

    def serve(self, *, batch_size: int | None = None, seed: int | None = 0) -> Server:
        """A context manager whose `submit(request)` returns a future of the `Result`.

        Any thread may submit. A request starts without waiting for others, and can be cancelled
        until it finishes. `batch_size` and `seed` are as for `stream`, in the order of arrival.
        """
        return Server(self, self._batch_size(batch_size), self._job_maker(seed))

    def _checked(self, prompts: Iterable[Prompt | Request], seed: Seed) -> list[Job]:
        jobs = list(self._jobs(prompts, seed))
        if refusal := next(filter(None, map(self._refusal, jobs)), None):
            raise BadValue(refusal.error)
        return jobs

    def calibrate(self, prompts: Iterable[Prompt | Request]) -> Choice | None:
        """Times the sizes of tree on a batch like `prompts`; None if the size was given.

        Returns the fastest's `nodes`, its expected `tokens_a_step` and `gain` over plain decoding,
        and whether it uses the trained drafter, `network`. "auto" takes that size only where no
        size can show in the image. Elsewhere, give it as `nodes`.
        """
        if self.method.nodes is not None or "nodes" not in self.method.kind.reads:
            return None
        jobs = [job for job in self._checked(prompts, 0) if not self._without_decoding(job)]
        if not jobs:
            raise BadValue("calibrating needs at least one image to draw")
        with self._working():
            self._follow_the_weights()
            if size_class(len(jobs)) not in self._tuners:
                self._runner = None  # the device may not hold two caches
                method = self.method.resolved(self._model, len(jobs))
                largest = autotune.candidates(method, self._model, len(jobs))[-1]
                loop = Loop(self._new_runner(largest), len(jobs), self._tuners)
                if failed := loop.add(jobs):
                    raise BadValue(failed[0].error)
                loop.scheduler.admit()
                loop.tuner(len(jobs))
            tuner = self._tuners[size_class(len(jobs))]
        return tuner.expect(tuner.method)
