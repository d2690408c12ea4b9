"""Checks and times every back end on the machine at hand. Private: see docs/install.md."""

from . import decoder_cases, layer_cases, public_cases, recall_cases

CASES = [*public_cases.CASES, *layer_cases.CASES, *decoder_cases.CASES, *recall_cases.CASES]
