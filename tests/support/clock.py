"""A simulated clock for the tuner."""

import pytest

from lantern_decode.engine import loop
from lantern_decode.engine.runner import Runner


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """`nodes="auto"` reads this clock, so that no test depends on the machine's load.

    After `clock(cost)`, a step of n nodes takes cost(n) seconds. It returns the sizes that run.
    """
    now = [0.0]
    ran = []
    step = Runner.step

    def start(cost, network=0):
        def timed(runner, images, method, steps=1):
            nodes = runner.drafter(method).nodes
            for _ in range(steps):
                now[0] += cost(nodes) + network * (method.drafter is not None)
                ran.append(nodes)
                step(runner, images, method)

        monkeypatch.setattr(Runner, "step", timed)
        return ran

    monkeypatch.setattr(loop, "perf_counter", lambda: now[0])
    start(lambda nodes: max(1, nodes / 4))
    return start
