"""Progress bars, log messages and warnings, on standard error."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..io.hub import one_line
from ..io.runs import rank_and_size
from ..jobs import Progress

_BAR = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit}, {remaining} left [{elapsed}{postfix}]"


class Bars:
    """A job's `progress`: a bar for each task, in the first process only."""

    bar: tqdm | None = None

    def __call__(self, now: Progress) -> None:
        if self.bar is None or self.bar.desc != now.task:
            self.close()
            if now.done >= now.total or rank_and_size()[0] > 0:
                return
            counts = {"total": now.total, "initial": now.done, "unit": now.unit}
            self.bar = tqdm(desc=now.task, bar_format=_BAR, smoothing=0.05, **counts)
        self.bar.set_postfix_str(now.note, refresh=False)
        self.bar.update(now.done - self.bar.n)
        if now.done >= now.total:
            self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "lantern_decode" and record.levelno == logging.INFO:
            return  # the decoder's choice of size, which a job says in the flags' words
        tqdm.write(record.getMessage(), file=sys.stderr)


def _show_warning(message: object, *_: object, **__: object) -> None:
    tqdm.write(f"warning: {one_line(message)}", file=sys.stderr)


@contextmanager
def to_the_terminal() -> Iterator[Bars]:
    logger = logging.getLogger("lantern_decode")
    level = logger.level
    handler = _AboveTheBar()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    bars = Bars()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield bars
    finally:
        bars.close()
        logger.removeHandler(handler)
        logger.setLevel(level)
