"""Checks and times every back end on the machine at hand. The names in `__all__` are public."""

from .catalog import CASES as CASES
from .compare import Mismatch
from .first_use import guard
from .jobs import Job, Outcome
from .machine import find_device
from .report import check
from .timing import time_call

__all__ = ["Job", "Mismatch", "Outcome", "check", "find_device", "guard", "time_call"]
