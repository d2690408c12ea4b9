"""A simulated clock for the tuner."""

import pytest

from lantern_decode.engine import tuner
from lantern_decode.engine.runner import Runner


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """`nodes="auto"` reads this clock, so that no test depends on the machine's load.

    After `clock(cost)`, a step of n nodes takes cost(n) seconds. It returns the sizes that run.
    """
    now, ran, step = [0.0], [], Runner.step

    def start(cost, network=0):
        def timed(runner, images, size):
            now[0] += cost(size.nodes) + network * size.network
            ran.append(size.nodes)
            step(runner, images, size)

        monkeypatch.setattr(Runner, "step", timed)
        return ran

    monkeypatch.setattr(tuner, "perf_counter", lambda: now[0])
    start(lambda nodes: max(1, nodes / 4))
    return start
