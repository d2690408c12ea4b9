"""Drafting and verification around any model's own decoding loop."""

from .loop import Speculator
from .step import Step

__all__ = ["Speculator", "Step"]
