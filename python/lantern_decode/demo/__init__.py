"""A small model, tokenizer and drafter, trained on Fashion-MNIST (Zalando SE, MIT licence)."""

from pathlib import Path

__all__ = ["CFG_SCALE", "CLASSES", "DRAFTER", "MODEL", "VQ"]

_WEIGHTS = Path(__file__).parent / "weights"
MODEL = _WEIGHTS / "gpt.safetensors"
VQ = _WEIGHTS / "vq.safetensors"
DRAFTER = _WEIGHTS / "drafter"
CFG_SCALE = 2.0
CLASSES = (
    "T-shirt",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Boot",
)
