"""Runs checks in another process, so that a crash, a hang or a dead GPU costs only one of them."""

import multiprocessing
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from .compare import Mismatch, describe


class Outcome(NamedTuple):
    """One row of the report."""

    eager: float | None = None  # seconds for a call
    graph: float | None = None
    note: str = ""
    failed: bool = False
    skipped: bool = False  # the back end does not serve this case, and `auto` passes over it


class Job(NamedTuple):
    """One check. It fails by raising: `Mismatch` for a wrong result."""

    subject: str
    method: str  # a back end, a peer or a draft
    run: Callable[[], Outcome]  # must pickle
    ours: bool = True  # a peer's failure is reported, and does not fail the check


def _work(jobs: Sequence[Job], results: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    warnings.filterwarnings("ignore", "falling back from")  # the report's head says why
    for job in jobs:
        try:
            results.send((job.run(), True))
        except Exception as error:
            healthy = isinstance(error, Mismatch)  # any other error may have been a sticky one
            results.send((Outcome(note=describe(error), failed=True), healthy))
            if not healthy:
                return


def _run_some(jobs: Sequence[Job], patience: float) -> Iterator[Outcome]:
    """Outcomes from one process, for as many jobs as it survives."""
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(jobs, sender))
    worker.start()
    sender.close()
    try:
        for _ in jobs:
            if not results.poll(patience):
                yield Outcome(note=f"no answer in {patience:g} s", failed=True)
                return
            outcome, healthy = results.recv()
            yield outcome
            if not healthy:
                return
        worker.join(10)  # it may leave in good order
    except EOFError:
        worker.join(10)
        code = worker.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        yield Outcome(note=f"the process died ({cause})", failed=True)
    finally:
        worker.kill()
        worker.join()


def run(jobs: Sequence[Job], patience: float = 240) -> Iterator[tuple[Job, Outcome]]:
    """`patience` is the seconds that one job may take. A peer can compile for two minutes."""
    done = 0
    while done < len(jobs):
        for outcome in _run_some(jobs[done:], patience):
            yield jobs[done], outcome
            done += 1
