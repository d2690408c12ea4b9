"""Checks every back end against the reference, times it, and prints a report."""

import functools
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from .. import triton
from ..dispatch import backends
from . import jobs
from .case import REAL, TINY, Case, Sizes
from .catalog import CASES
from .compare import check_eagerly, check_in_a_graph
from .jobs import Job, Outcome
from .machine import find_device, hardware, versions
from .peers import PEERS, Peer, verify_peer
from .timing import time_call


def _run_backend(case: Case, sizes: Sizes, backend: str, device: torch.device) -> Outcome:
    interpreted = backend == "triton" and device.type == "cpu"
    sizes = TINY if interpreted else sizes
    try:
        held = check_eagerly(case, sizes, backend, device)
    except (NotImplementedError, backends.CannotBuild) as error:
        unbuilt = isinstance(error, backends.CannotBuild)
        if backend == "reference" or (unbuilt and triton.builds_all_kernels()):
            raise
        return Outcome(note=str(error), skipped=True)
    if interpreted:
        return Outcome(note="interpreted, so tiny and not timed")
    if device.type != "cpu":
        check_in_a_graph(case, sizes, backend, held)
    return time_call(functools.partial(case.call, backend, *held), device)


def _run_peer(case: Case, sizes: Sizes, peer: Peer, device: torch.device) -> Outcome:
    return time_call(peer.prepare(*(x.to(device) for x in case.inputs(sizes, 0))), device)


def _run_named(name: str, sizes: Sizes, method: str | Peer, device: torch.device) -> Outcome:
    case = next(case for case in CASES if case.name == name)  # a case itself does not pickle
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if isinstance(method, Peer):
            return _run_peer(case, sizes, method, device)
        return _run_backend(case, sizes, method, device)


def _operation_jobs(device: torch.device, peers: Sequence[Peer]) -> list[Job]:
    """For each case the reference comes first, as the time that the others are compared with."""
    found = []
    real = REAL if device.type == "cuda" else REAL._replace(codes=4096)
    for case in CASES:
        usable = [
            name for name in backends.serving(case.operation) if not backends.why_not(name, device)
        ]
        for batch in (real.batch, *case.more_batches):
            subject = case.name if batch == real.batch else f"{case.name}, B = {batch}"
            sizes = real._replace(batch=batch)
            run = functools.partial(_run_named, case.name, sizes, device=device)
            for backend in ("reference", *usable):
                found.append(Job(subject, backend, functools.partial(run, backend)))
            for peer in peers:
                if peer.case == case.name:
                    found.append(Job(subject, peer.name, functools.partial(run, peer), ours=False))
    return found


def _print_row(*cells: str) -> None:
    print("{:26}{:16}{:8}{:>11}{:>11}{:>10}  {}".format(*cells).rstrip(), flush=True)


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e6 * seconds:,.{int(seconds < 1e-4)}f}"


def _result(job: Job, outcome: Outcome) -> str:
    if not job.ours:
        return "peer"
    if outcome.failed:
        return "FAILS"
    return "skipped" if outcome.skipped else "ok"


def print_report(device: torch.device, planned: Sequence[Job]) -> int:
    """Prints each row as it is known. Returns the exit status."""
    began = time.perf_counter()
    print(f"{hardware(device)}\n{versions()}, {platform.system()} {platform.machine()}")
    print(f"imported from {Path(__file__).parents[1]}")
    for name in backends.FUSED:
        reason = backends.why_not(name, device)
        print(f"{name} back end: {f'unusable: {reason}' if reason else 'usable'}")
    print()
    _print_row("case", "method", "result", "eager us", "graph us", "speed-up", "")

    passed = 0
    failures = []
    firsts: dict[str, float | None] = {}
    for job, outcome in jobs.run(planned):
        seconds = outcome.graph or outcome.eager
        first = firsts.setdefault(job.subject, seconds)
        result = _result(job, outcome)
        times = map(_microseconds, (outcome.eager, outcome.graph))
        ratio = f"{first / seconds:.2f}x" if first and seconds else ""
        _print_row(job.subject, job.method, result, *times, ratio, outcome.note)
        passed += result == "ok"
        if result == "FAILS":
            failures.append(f"{job.subject} ({job.method})")

    seconds = time.perf_counter() - began
    print("\nA speed-up is over the case's first row, in a graph where there is one.")
    print(f"{passed} of {passed + len(failures)} checks passed in {seconds:.0f} s.")
    if failures:
        print(f"Failed: {'; '.join(failures)}. Please paste all of this into a bug report.")
    return int(bool(failures))


def check(
    device: torch.device | str | None = None,
    only: str | None = None,
    *,
    more: Sequence[Job] = (),
    verifiers: Mapping[str, Callable[..., Callable[[], object]]] | None = None,
) -> int:
    """Checks and times each operation on each back end, and prints a report. 1 if any fails, or 0.

    The checks run in a spawned process, so a script calls this under `if __name__ == "__main__"`.

    Args:
        only: runs the cases whose name holds this text.
        more: jobs to run after the operations.
        verifiers: other libraries' tree verification to time, by name. Each takes the keywords
            `logits`, `uncond_logits`, `tokens`, `parents` (a list), `uniforms`, `cfg_scale` and
            `top_k`, and returns the call to time. It must pickle.
    """
    device = find_device(device)
    peers = [*PEERS, *(verify_peer(*item) for item in (verifiers or {}).items())]
    planned = [*_operation_jobs(device, peers), *more]
    chosen = [job for job in planned if (only or "") in job.subject]
    if not chosen:
        names = ", ".join(dict.fromkeys(job.subject.partition(",")[0] for job in planned))
        raise ValueError(f"--only {only} matches none of {names}")
    return print_report(device, chosen)
