"""How a job tells its caller how far it is."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """What a job's `progress` function is called with: when a task starts, and after each step."""

    task: str  # "generating", "tokens", "training", or the name of a sweep's row
    done: float  # what earlier runs did is included, and an image in progress counts in part
    total: int
    unit: str  # "images" or "steps"
    note: str = ""


Report = Callable[[Progress], object]


def silent(progress: Progress) -> None:
    return


class ImageCounter:
    """Turns a decoder's counts of new tokens into `Progress`: one image can take minutes."""

    def __init__(self, report: Report, task: str, total: int, length: int, done: int = 0) -> None:
        self.report = report
        self.task = task
        self.total = total
        self.length = length
        self.tokens = done * length
        self(0)

    def __call__(self, tokens: int) -> None:
        self.tokens += tokens
        self.report(Progress(self.task, self.tokens / self.length, self.total, "images"))
