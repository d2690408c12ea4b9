"""A queue in front of the decoding loop, for requests that arrive while others run."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING

from .engine.loop import Loop
from .engine.request import Job, Request
from .engine.result import Result
from .errors import BadValue
from .models.base import Prompt

if TYPE_CHECKING:
    from .decoder import Decoder

_MOST_STEPS = 4  # between two looks at the queue


class Server:
    """What `Decoder.serve` returns. One thread decodes, for as long as the `with` block lasts.

    Leaving the block waits for every request. Leaving it by an exception cancels them.
    """

    def __init__(
        self, decoder: "Decoder", batch_size: int, job: Callable[[int, Prompt | Request], Job]
    ) -> None:
        self._decoder = decoder
        self._batch_size = batch_size
        self._job = job
        self._thread = threading.Thread(target=self._work, name="lantern-serve", daemon=True)
        self._changed = threading.Condition()  # guards the four below
        self._open = False
        self._submitted = 0
        self._queue: collections.deque[Job] = collections.deque()
        # A future stays pending while it is decoded, since a running one cannot be cancelled.
        self._futures: dict[int, Future[Result]] = {}
        self._taken: set[int] = set()  # jobs that have left the queue; only the thread uses it

    def __enter__(self) -> "Server":
        if self._thread.ident is not None:
            raise RuntimeError("a server lasts for one block; call `decoder.serve()` again")
        self._open = True
        self._thread.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._changed:
            self._open = False
            self._changed.notify()
        try:
            if error is None:
                self._thread.join()
        finally:  # also if that wait is interrupted
            for future in self._futures.copy().values():
                future.cancel()
            self._thread.join()

    def submit(self, request: Prompt | Request) -> Future[Result]:
        """Queues one image, from any thread. It can be cancelled until it has finished.

        The future of a request that is invalid or faults raises ValueError, and the others go on.
        """
        future: Future[Result] = Future()
        with self._changed:
            if not self._open:
                raise RuntimeError("submit works only inside `with decoder.serve() as server`")
            job = self._job(self._submitted, request)
            self._submitted += 1
            future.add_done_callback(functools.partial(self._forget, job.number))
            self._futures[job.number] = future
            self._queue.append(job)
            self._changed.notify()
        return future

    def _forget(self, number: int, future: Future[Result]) -> None:
        with self._changed:
            del self._futures[number]
        if future.cancelled():
            future.set_running_or_notify_cancel()  # which `concurrent.futures.wait` listens for

    def _settle(self, number: int, outcome: Result | BaseException) -> None:
        if isinstance(outcome, Result) and outcome.error is not None:
            outcome = BadValue(outcome.error)
        with contextlib.suppress(KeyError, InvalidStateError):  # it has been cancelled
            if isinstance(outcome, Result):
                self._futures[number].set_result(outcome)
            else:
                self._futures[number].set_exception(outcome)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or not self._open)
                if not self._queue:
                    return
            try:
                with self._decoder._loop(self._batch_size, varies=True) as loop:
                    self._drain(loop)
            except BaseException as error:  # a step failed, and with it the batch
                for number in self._taken or [job.number for job in self._take()]:
                    self._settle(number, error)
            self._taken.clear()

    def _take(self) -> list[Job]:
        """Up to a batch of the queue's jobs, so that their prompts share a pass."""
        jobs: list[Job] = []
        with self._changed:
            while self._queue and len(jobs) < self._batch_size:
                job = self._queue.popleft()
                if job.number in self._futures:
                    jobs.append(job)
        return jobs

    def _prefill(self, loop: Loop, jobs: list[Job]) -> None:
        """Whatever goes wrong here leaves the running images alone."""
        try:
            early = [self._decoder._without_decoding(job) for job in jobs]
            with self._decoder._working():
                failed = loop.add([job for job, x in zip(jobs, early, strict=True) if x is None])
        except Exception as error:
            for job in jobs:
                self._settle(job.number, error)
        else:
            for result in filter(None, early + failed):
                self._settle(result.index, result)

    def _drain(self, loop: Loop) -> None:
        """Decodes until nothing is left. Futures are settled outside the decoder's lock."""
        scheduler = loop.scheduler
        while self._queue or scheduler.busy:
            settled = {number for number in self._taken if number not in self._futures}
            if settled:
                self._taken -= settled
                with self._decoder._working():
                    scheduler.retire(settled)
            if self._queue and scheduler.wants_jobs:
                jobs = self._take()
                self._taken |= {job.number for job in jobs}
                self._prefill(loop, jobs)
            elif scheduler.busy:
                with self._decoder._working():
                    results, _ = loop.advance(_MOST_STEPS)
                for result in results:
                    self._settle(result.index, result)
