"""LlamaGen's text encoder."""

import warnings

import torch
from torch import Tensor

from ..extras import pretrained
from .assumptions import assume
from .cleaning import clean_caption

FLAN_T5 = {512: "small", 768: "base", 1024: "large", 2048: "xl", 4096: "xxl"}  # by width


class Captions:
    """Turns a caption into Flan-T5 states [length,width]. Loads the encoder when first used."""

    def __init__(self, name: str | None, slots: int, width: int, device: torch.device) -> None:
        self.name = name or (f"google/flan-t5-{FLAN_T5[width]}" if width in FLAN_T5 else None)
        self.slots, self.width, self.device = slots, width, device
        self.loaded, self.assumed = False, name is None and width != 2048  # LlamaGen's is the XL

    def load(self) -> None:
        if self.loaded:
            return
        if self.name is None:
            raise ValueError(
                f"no Flan-T5 has this model's width of {self.width}; name a text encoder"
            )
        clean_caption("")  # a missing library should show before the download
        with pretrained(f"the text encoder {self.name}") as transformers:
            width = transformers.AutoConfig.from_pretrained(self.name).d_model
            if width != self.width:
                raise ValueError(f"its width is {width}, and the model reads {self.width}")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
            dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16  # fp16 overflows
            encoder, report = transformers.T5EncoderModel.from_pretrained(
                self.name, dtype=dtype, output_loading_info=True
            )
            if report["missing_keys"]:  # transformers would fill these with random numbers
                raise ValueError(f"its {min(report['missing_keys'])} is missing")
        if self.assumed:
            assume(f"the model names no text encoder; assumed {self.name}", "--text-encoder")
        self.encoder, self.loaded = encoder.to(self.device), True

    @torch.no_grad()
    def __call__(self, caption: str) -> Tensor:
        self.load()
        text = clean_caption(caption)
        if caption.strip() and not text:
            warnings.warn(f"LlamaGen's text cleaning leaves nothing of {caption!r}", stacklevel=2)
        ids = self.tokenizer(text, max_length=self.slots, truncation=True, return_tensors="pt")
        return self.encoder(input_ids=ids.input_ids.to(self.device)).last_hidden_state[0]
