"""Checks and times every back end on the machine at hand. Private: see docs/install.md."""

from . import layer_cases, public_cases, recall_cases
from .case import Case

CASES: list[Case] = public_cases.CASES + layer_cases.CASES + recall_cases.CASES
