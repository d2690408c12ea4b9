"""Every case, in the order that they are checked."""

from . import decoder_cases, layer_cases, public_cases, recall_cases

CASES = [*public_cases.CASES, *layer_cases.CASES, *decoder_cases.CASES, *recall_cases.CASES]
