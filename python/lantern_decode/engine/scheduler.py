"""Which requests wait and which run. A finished one is replaced at once."""

import collections
from collections.abc import Collection

from .request import Job
from .runner import Prefilled, Runner


class Scheduler:
    """`running[i]` is the job at index i of the runner's batch."""

    def __init__(self, runner: Runner, batch_size: int) -> None:
        self.runner = runner
        self.batch_size = batch_size
        self.waiting: collections.deque[Prefilled] = collections.deque()
        self.running: list[Job] = []

    @property
    def wants_jobs(self) -> bool:
        return len(self.running) + len(self.waiting) < self.batch_size

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.batch_size:
            job, batch, row, prompt_slots = self.waiting.popleft()
            index = len(self.running)
            self.runner.reserve(self.batch_size, batch.guidance.rows, prompt_slots, running=index)
            self.runner.batch.take(index, batch, row)
            self.running.append(job)

    def retire(self, numbers: Collection[int]) -> None:
        """Drops these jobs, wherever they are. The last running job moves into each gap."""
        self.waiting = collections.deque(x for x in self.waiting if x.job.number not in numbers)
        for index in reversed(range(len(self.running))):
            if self.running[index].number in numbers:
                last = self.running.pop()
                if index < len(self.running):
                    self.running[index] = last
                    self.runner.batch.take(index, self.runner.batch, len(self.running))
