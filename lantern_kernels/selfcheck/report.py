"""Checks every back end against the reference, times it, and prints a report."""

import argparse
import functools
import importlib.metadata
import platform
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from ..cpu import extension
from ..dispatch import backends
from . import CASES, jobs
from .case import REAL, TINY, Case, Sizes
from .compare import check_eagerly, check_in_a_graph
from .jobs import Job, Outcome
from .peers import PEERS, Peer
from .timing import time_call

_PACKAGES = ("lantern-kernels", "torch", "triton", "transformers", "flashinfer-python", "sglang")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--only", metavar="TEXT", help="only the cases whose name holds this")


def find_device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use device {name}: {str(error).splitlines()[0]}") from None


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        found += [f"{name} {x.version}" for x in importlib.metadata.distributions(name=name)][:1]
    return ", ".join(found)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"{torch.cuda.get_device_name(device)} (sm_{major}{minor}, CUDA {torch.version.cuda})"
        )
    if device.type != "cpu":
        return str(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    threads = torch.get_num_threads()
    vectors = "" if backends.why_not("cpu", device) else f", {extension.instruction_set()}"
    return f"{(names or [platform.machine()])[0]}{vectors}, {threads} thread{'s' * (threads > 1)}"


def _run_backend(case: Case, sizes: Sizes, backend: str, device: torch.device) -> Outcome:
    interpreted = backend == "triton" and device.type == "cpu"
    sizes = TINY if interpreted else sizes
    held = check_eagerly(case, sizes, backend, device)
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


def operation_jobs(device: torch.device, more_peers: Sequence[Peer] = ()) -> list[Job]:
    """For each case the reference comes first, as the time that the others are compared with."""
    found = []
    real = REAL if device.type == "cuda" else REAL._replace(codes=4096)
    for case in CASES:
        usable = [
            name for name in backends.serving(case.operation) if not backends.why_not(name, device)
        ]
        peers = [peer for peer in (*PEERS, *more_peers) if peer.case == case.name]
        for batch in (real.batch, *case.more_batches):
            subject = case.name if batch == real.batch else f"{case.name}, B = {batch}"
            run = functools.partial(
                _run_named, case.name, real._replace(batch=batch), device=device
            )
            found += [Job(subject, x, functools.partial(run, x)) for x in ("reference", *usable)]
            found += [Job(subject, x.name, functools.partial(run, x), ours=False) for x in peers]
    return found


def _line(*cells: str) -> str:
    return "{:26}{:16}{:8}{:>11}{:>11}{:>10}  {}".format(*cells).rstrip()


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e6 * seconds:,.{int(seconds < 1e-4)}f}"


def print_report(device: torch.device, planned: Sequence[Job], only: str | None) -> int:
    """Prints each row as it is known. Returns the exit status."""
    chosen, began = [job for job in planned if (only or "") in job.subject], time.perf_counter()
    if not chosen:
        names = ", ".join(dict.fromkeys(job.subject.partition(",")[0] for job in planned))
        raise ValueError(f"--only {only} matches none of {names}")
    print(f"{hardware(device)}\n{versions()}, {platform.system()} {platform.machine()}")
    print(f"imported from {Path(__file__).parents[1]}")
    for name in backends.FUSED:
        reason = backends.why_not(name, device)
        print(f"{name} back end: {f'unusable: {reason}' if reason else 'usable'}")
    print(
        "\n" + _line("case", "method", "result", "eager us", "graph us", "speed-up", ""), flush=True
    )

    failures, firsts = [], dict[str, float | None]()
    for job, outcome in jobs.run(chosen):
        seconds = outcome.graph or outcome.eager
        first = firsts.setdefault(job.subject, seconds)
        result = ("FAILS" if outcome.failed else "ok") if job.ours else "peer"
        times = _microseconds(outcome.eager), _microseconds(outcome.graph)
        ratio = f"{first / seconds:.2f}x" if first and seconds else ""
        print(_line(job.subject, job.method, result, *times, ratio, outcome.note), flush=True)
        failures += [f"{job.subject} ({job.method})"] * (outcome.failed and job.ours)

    count, seconds = sum(job.ours for job in chosen), time.perf_counter() - began
    print("\nA speed-up is over the case's first row, in a graph where there is one.")
    print(f"{count - len(failures)} of {count} checks passed in {seconds:.0f} s.")
    if failures:
        print(f"Failed: {'; '.join(failures)}. Please paste all of this into a bug report.")
    return int(bool(failures))
