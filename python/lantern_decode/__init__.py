"""Image generation with speculative decoding. The names in `__all__` are public."""

from .decoder import Decoder, Result
from .models.eagle import load_drafter
from .models.loading import load_model

__all__ = ["Decoder", "Result", "load_drafter", "load_model"]
