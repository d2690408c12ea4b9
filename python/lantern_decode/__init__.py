"""Image generation with speculative decoding. The names in `__all__` are public."""

from . import extras as extras  # first, since it says so if torch is too old
from .decoder import Decoder
from .engine.drafter import Draft, Drafter
from .engine.request import Request
from .engine.result import Result
from .method import Method
from .models.assumptions import AssumedSetting
from .models.base import Context, ImageModel, Prefix, Shape
from .models.eagle import load_drafter
from .models.loading import load_model

__all__ = [
    "AssumedSetting",
    "Context",
    "Decoder",
    "Draft",
    "Drafter",
    "ImageModel",
    "Method",
    "Prefix",
    "Request",
    "Result",
    "Shape",
    "load_drafter",
    "load_model",
]
