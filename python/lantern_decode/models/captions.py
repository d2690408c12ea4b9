"""LlamaGen's text encoder."""

import unicodedata
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import BadValue
from ..extras import pretrained
from ..io import checkpoints, hub
from .assumptions import unknown
from .cleaning import clean_caption
from .tokenizers import load_tokenizer

FLAN_T5 = {512: "small", 768: "base", 1024: "large", 2048: "xl", 4096: "xxl"}  # by width
MAX_CHARACTERS = 10_000  # cleaning takes quadratic time, and 120 tokens are about 500 characters
_LAST_KNOWN = "\u052f"  # the end of Unicode's Latin, Greek and Cyrillic letters


def _mostly_lost(caption: str, cleaned: str) -> bool:
    """Cleaning deletes Chinese, and T5 has one id for all of Korean, Japanese or emoji."""
    foreign = (unicodedata.category(x) for x in caption if x > _LAST_KNOWN)
    lost = sum(kind in ("Lo", "So") for kind in foreign)  # letters without case, and symbols
    return lost > sum(x.isalnum() and x <= _LAST_KNOWN for x in cleaned)


class Captions:
    """Turns a caption into T5 states [length,width]. Each part is loaded when first needed."""

    def __init__(
        self, name: str | Path | None, slots: int, width: int, device: torch.device
    ) -> None:
        self.slots = slots
        self.width = width
        self.device = device
        self.likely = f"google/flan-t5-{FLAN_T5[width]}" if width in FLAN_T5 else None
        self.name = self.likely if width == 2048 else None  # LlamaGen's authors use the XL
        if name is not None:
            self.name = str(name)
            self._folder()

    def _folder(self) -> Path:
        """Its config, checked, and its tokenizer's files."""
        if self.name is None:
            raise unknown("the model", {"text-encoder": self.likely or "NAME"})
        folder = hub.locate_small_files(self.name)
        width = checkpoints.read_config(folder).get("d_model")
        if width is None:
            raise BadValue(f"the text encoder {self.name} has no config.json of a T5 model")
        if width != self.width:
            raise BadValue(
                f"cannot use the text encoder {self.name}: its width is {width}, and the model "
                f"reads {self.width}"
            )
        return checkpoints.folder_of(folder)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._folder(), str(self.name))

    @cached_property
    def encoder(self) -> Any:
        dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16  # fp16 overflows
        folder = self._folder()
        hub.locate(str(self.name))
        with pretrained(f"the text encoder {self.name}") as transformers:
            encoder, report = transformers.T5EncoderModel.from_pretrained(
                folder, torch_dtype=dtype, output_loading_info=True
            )
            if report["missing_keys"]:  # transformers would fill these with random numbers
                raise BadValue(f"its {min(report['missing_keys'])} is missing")
        return encoder.to(self.device, dtype)

    def encode(self, caption: str) -> Any:
        """Its `ids`, cleaned and cut as in training, and what was cut as `overflowing`."""
        if len(caption) > MAX_CHARACTERS:
            raise BadValue(
                f"the caption has {len(caption):,} characters, and the limit is "
                f"{MAX_CHARACTERS:,}; the model reads {self.slots} tokens"
            )
        text = clean_caption(caption)
        if (caption.strip() and not text) or _mostly_lost(caption, text):
            raise BadValue(
                f"LlamaGen reads English, and its text encoder leaves nothing of {caption[:80]!r}, "
                "or too little to draw"
            )
        return self.tokenizer(text, max_length=self.slots, truncation=True).encodings[0]

    @torch.no_grad()
    def __call__(self, caption: str) -> Tensor:
        ids = torch.tensor([self.encode(caption).ids], device=self.device)
        return self.encoder(input_ids=ids).last_hidden_state[0]
