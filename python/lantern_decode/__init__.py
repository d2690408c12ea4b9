"""Image generation with speculative decoding. The names in `__all__` are public."""

from .decoder import Decoder
from .engine.drafter import Draft, Drafter
from .engine.request import Request
from .engine.result import Result
from .models.assumptions import AssumedSetting
from .models.eagle import load_drafter
from .models.loading import load_model

__all__ = [
    "AssumedSetting",
    "Decoder",
    "Draft",
    "Drafter",
    "Request",
    "Result",
    "load_drafter",
    "load_model",
]
