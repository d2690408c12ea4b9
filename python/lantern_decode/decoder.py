"""The public face of the engine."""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import lantern_kernels as lk
from lantern_kernels.core import checks

from . import drafters
from .engine import request as requests
from .engine.drafter import Drafter
from .engine.own_rule import OwnRule
from .engine.request import Request
from .engine.result import Result
from .engine.runner import Runner
from .engine.scheduler import Job, Scheduler, failure
from .engine.step import Method
from .engine.tuner import Choice, Tuner
from .models.base import ImageModel, Prompt
from .models.eagle import Eagle

Seed = int | Sequence[int] | None
Progress = Callable[[int], object]


class _Read(NamedTuple):
    jobs: list[Job]
    more: bool  # whether the input may hold others
    error: Exception | None = None  # what the input raised


def _silent(tokens: int) -> None:
    return


def _uncompiled(module: Any) -> Any:
    """The module inside `torch.compile`'s wrapper. The step is fused already."""
    return getattr(module, "_orig_mod", module)


def _check_rule(rule: object, model: ImageModel) -> None:
    if not isinstance(rule, lk.Rule):
        if isinstance(rule, type) or not callable(rule):
            raise TypeError(f"rule must be a rule such as Exact(), or a function, not {rule!r}")
        return
    pooling = rule._pooling(1, model.device)
    table = pooling.neighbors
    if table is not None and (len(table) not in (model.codes, model.vocabulary) or pooling.offset):
        raise ValueError(
            f"the rule's table has {len(table):,} rows at offset {pooling.offset}, and this model "
            f"needs {model.codes:,} at offset 0; build it with proximity_table(model.codebook(), k)"
        )


class Decoder:
    """Generates images from `model`. The defaults are lossless. Threads may share a decoder.

    Args:
        drafter: a network from `load_drafter`.
        draft: one of the names in docs/drafts.md, or your own `Drafter`. The default is "recall"
            under the exact rule.
        nodes: the size of a step's tree, the root included, so 1 is plain decoding. "auto" times
            a few sizes and takes the fastest; a named "jacobi" or "dynamic" has its usual size.
        rule: from `lantern_kernels`, with a table from `proximity_table(model.codebook(), k)`, or
            your own function.
        cfg_scale, top_k: by default the model's, which docs/models.md lists.
        tree: the static tree, as Medusa's and EAGLE's lists of child ranks.
        window: Jacobi's drafts a step, by default 32.
        depth, beam: the dynamic tree's levels and the nodes expanded in each, by default 5 and 10.
        log_probs: whether results hold their tokens' log-probabilities.
    """

    def __init__(
        self,
        model: ImageModel,
        drafter: Eagle | None = None,
        *,
        draft: str | Drafter | None = None,
        nodes: int | str = "auto",
        rule: lk.Rule | OwnRule | None = None,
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
        model, drafter = _uncompiled(model), _uncompiled(drafter)
        if not isinstance(model, ImageModel):
            raise TypeError(f"model must come from load_model, not be a {type(model).__name__}")
        rule = lk.Exact() if rule is None else rule
        _check_rule(rule, model)
        shapes = drafters.Shapes(nodes, tree, window, depth, beam)
        self.draft, sizes = drafters.choose(model, drafter, rule, draft, shapes)
        self._model = model
        self._methods = {size: Method(one, rule, log_probs) for size, one in sizes.items()}
        given = {"cfg_scale": cfg_scale, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        usual = {"cfg_scale": model.cfg_scale, "temperature": 1, "top_k": model.top_k, "top_p": 1}
        self._sampling = usual | requests.check_sampling(given)
        self._tuners: dict[object, Tuner] = {}
        self._runner: Runner | None = None  # the one that the last stream left
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own cache and graphs."""
        return self.__dict__ | {"_runner": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """The engine runs alike whatever modes the caller is in. Never held across a yield."""
        device = self._model.device.type
        if device == "meta":
            raise ValueError("the model is on the meta device, which holds no weights")
        autocast = torch.autocast(device, enabled=False)
        with self._lock, torch.inference_mode(), autocast:
            yield

    @contextlib.contextmanager
    def _scheduler(self, batch_size: int) -> Iterator[Scheduler]:
        """A stream borrows the idle runner, so streams that overlap never share a cache."""
        with self._lock:
            scheduler = Scheduler(
                self._model, self._methods, batch_size, self._runner, self._tuners
            )
            self._runner = None
        try:
            yield scheduler
        finally:
            self._runner = scheduler.runner

    def _jobs(self, given: Iterable[Prompt | Request], seed: Seed) -> Iterator[Job]:
        if isinstance(given, (str, Request)) or not isinstance(given, Iterable):
            raise TypeError(f"prompts must be a list, such as [{given!r}]")
        listed = np.asarray(secrets.randbits(62) if seed is None else seed, dtype=object).tolist()
        many = isinstance(listed, list)
        seeds = iter(listed) if many else itertools.count(requests.check_seed(listed))

        def job(number: int, item: Prompt | Request) -> Job:
            if many and number >= len(listed):
                raise ValueError("seed must be one 64-bit integer, or one for each prompt")
            request = item if isinstance(item, Request) else Request(item)
            defaults = self._sampling | {"seed": requests.check_seed(next(seeds))}
            return Job(number, requests.complete(request, defaults))

        return itertools.starmap(job, enumerate(given))

    def _without_decoding(self, job: Job) -> Result | None:
        """The result of a request that is invalid, or whose prefix is a whole image."""
        try:
            with self._lock:  # this may load a text encoder
                requests.check(job.request, self._model)
        except ValueError as error:
            return failure(job, str(error))
        kept, (number, request) = requests.kept_tokens(job.request), job
        if len(kept) < self._model.length:
            return None
        assert request.seed is not None
        log_probs: list[float] | None = [] if self._methods[max(self._methods)].log_probs else None
        return Result(request.prompt, request.seed, kept, 0, 0, self._model, number, [], log_probs)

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
        read = _Read([], more=True)
        with self._scheduler(batch_size) as scheduler:
            while read.more or scheduler.busy:
                arrived: list[Job] = []
                if read.more and scheduler.wants_jobs:
                    read = yield from self._read(jobs, batch_size, progress)
                    arrived = read.jobs
                with self._working():  # at one go, so that two streams never both calibrate
                    scheduler.add(arrived)
                    scheduler.seat()
                    if not scheduler.busy or (read.more and scheduler.wants_jobs):
                        continue
                    finished, tokens = scheduler.advance()
                progress(tokens)
                yield from finished
        if read.error is not None:
            raise read.error

    def stream(
        self,
        requests: Iterable[Prompt | Request],
        *,
        batch_size: int = 8,
        seed: Seed = 0,
        progress: Progress | None = None,
    ) -> Iterator[Result]:
        """Yields each image as it finishes. `requests` is read lazily, a batch at a time.

        A request that is invalid or faults gives a result with an `error`, and the others go on.
        Request i has its own seed, or else `seed` + i, or `seed[i]`; None draws one at random.
        `progress` is called with each count of new tokens.
        """
        return self._run(
            self._jobs(requests, seed), _check_batch_size(batch_size), progress or _silent
        )

    def generate(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        seed: Seed = 0,
        batch_size: int = 8,
        progress: Progress | None = None,
    ) -> list[Result]:
        """`stream`'s results in the order of `prompts`. An error in one raises ValueError."""
        jobs, results = self._checked(prompts, seed), []
        if np.asarray(seed, dtype=object).shape not in ((), (len(jobs),)):
            raise ValueError("seed must be one 64-bit integer, or one for each prompt")
        for result in self._run(iter(jobs), _check_batch_size(batch_size), progress or _silent):
            if result.error is not None:
                raise ValueError(result.error)
            results.append(result)
        return sorted(results, key=lambda result: result.index)

    def _checked(self, prompts: Iterable[Prompt | Request], seed: Seed) -> list[Job]:
        jobs = list(self._jobs(prompts, seed))
        with self._lock:
            for job in jobs:
                requests.check(job.request, self._model)
        return jobs

    def calibrate(self, prompts: Iterable[Prompt | Request]) -> Choice | None:
        """What `nodes="auto"` takes for a batch like `prompts`; None if the size is fixed.

        Returns `nodes`, the expected `tokens_a_step` and `gain` over plain decoding, and whether
        the trained drafter is used, `network`. Otherwise the first stream calibrates by itself.
        """
        if len(self._methods) == 1:
            return None
        length = self._model.length
        jobs = [
            j for j in self._checked(prompts, 0) if len(requests.kept_tokens(j.request)) < length
        ]
        if not jobs:
            raise ValueError("calibrating needs at least one image to draw")
        with self._scheduler(len(jobs)) as scheduler, self._working():
            scheduler.add(jobs)
            scheduler.seat()
        assert scheduler.tuner is not None
        return scheduler.tuner.expect(scheduler.tuner.size)


def _check_batch_size(batch_size: int) -> int:
    return checks.integer("batch_size", requests.whole(batch_size), 1)
