"""A small model, tokenizer and drafter, trained on Fashion-MNIST (Zalando SE, MIT licence)."""

from pathlib import Path

_WEIGHTS = Path(__file__).parent / "weights"
MODEL, VQ, DRAFTER = _WEIGHTS / "gpt.safetensors", _WEIGHTS / "vq.safetensors", _WEIGHTS / "drafter"
CFG_SCALE = 2.0
CLASSES = (
    "T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot",
)  # fmt: skip
