"""Times one call, eagerly and in a CUDA graph. The inputs stay the same, so caches are warm."""

import statistics
import time
from collections.abc import Callable

import torch

from ..graphs import capture
from .jobs import Outcome

_GRAPH_CALLS = 10  # in one replay, to spread the replay's own launch and wait


def _median(call: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < 0.1 and len(times) < 200):
        began = time.perf_counter()
        call()
        if device.type != "cpu":
            getattr(torch, device.type).synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


@torch.no_grad()
def time_call(call: Callable[[], object], device: torch.device, graph: bool = True) -> Outcome:
    """The median seconds of `call`: eagerly, and with `graph` also in a CUDA graph."""
    eager = _median(call, device)
    if device.type != "cuda" or not graph:
        return Outcome(eager)

    def several() -> None:
        for _ in range(_GRAPH_CALLS):
            call()

    replay = capture(several, device)
    replay()  # eager
    replay()  # records
    return Outcome(eager, _median(replay, device) / _GRAPH_CALLS)
