"""Reports bad statuses for hosts that can neither wait for the device nor take an exception."""

import functools
import logging

import torch
from torch import Tensor

from ..core.mode import may_read
from ..core.verdict import Status

_logger = logging.getLogger("lantern_kernels")


class _FaultLog:
    """Logs bad statuses without waiting for the device.

    The device counts them, and copies the counts to the host when it gets that far. Each call logs
    what has arrived, so a GPU's fault appears a step or two late.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # so that calls in either mode may update them
            self.counts = torch.zeros(len(Status), dtype=torch.int64, device=device)
            self.arrived = torch.zeros_like(
                self.counts, device="cpu", pin_memory=device.type == "cuda"
            )
        self.logged = [0] * len(Status)

    def add(self, statuses: Tensor) -> None:
        self.counts.index_add_(0, statuses, torch.ones_like(statuses))
        self.arrived.copy_(self.counts, non_blocking=True)
        arrived = self.arrived.tolist()
        for status in Status:
            new = arrived[status] - self.logged[status]
            if new and status != Status.OK:
                message = (
                    "%d request(s) had status %s, so their output is not a sample of the model"
                )
                _logger.error(message, new, status.name)
        self.logged = arrived


_fault_log = functools.cache(_FaultLog)


def log_faults(statuses: Tensor) -> None:
    """On a CPU or a CUDA GPU, and not in a graph, whose replays run no Python."""
    if may_read(statuses, wait=True):
        _fault_log(statuses.device).add(statuses)
