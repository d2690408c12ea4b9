"""Janus-Pro, whose image tokens have their own embedding and head."""

from collections.abc import Sequence
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from lantern_kernels.nn import linear

from .backbone import Backbone


class Janus(Backbone):
    architecture = "JanusForConditionalGeneration"
    cfg_scale, top_k = 5.0, 0
    needs_vq = False

    def __init__(self, model: Any, tokenizer: Any) -> None:
        parts = model.model
        super().__init__(parts.language_model, tokenizer)
        self.vqmodel, self.output = parts.vqmodel, parts.generation_head
        # The aligner sees one token at a time, so its results can be a table.
        self.table = nn.Buffer(parts.generation_aligner(parts.generation_embeddings.weight))
        self.vocabulary = self.codes = len(self.table)
        self.grid = parts.vqmodel.config.num_patches
        self.length = self.grid**2
        stored = model.generation_config.pad_token_id
        self.blank = tokenizer.pad_token_id if stored is None else stored

    @classmethod
    def wrap(cls, model: Any, tokenizer: Any, names: Sequence[str], grid: int | None) -> Self:
        wrapped = cls(model, tokenizer)
        if grid not in (None, wrapped.grid):
            raise ValueError(f"its grid is fixed at {wrapped.grid}, not {grid}")
        return wrapped

    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        text = f"<|User|>: {prompt}\n\n<|Assistant|>:{self.tokenizer.boi_token}"
        ids = [self.tokenizer.bos_token_id, *self.text_ids(text)]
        return ids, [ids[0], *[self.blank] * (len(ids) - 2), ids[-1]]

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.table)

    def head(self, states: Tensor, index: Tensor | None) -> Tensor:
        first, last = self.output.proj_out, self.output.vision_head
        hidden = self.output.activation_fn(linear(states, first.weight, first.bias))
        return linear(hidden, last.weight, last.bias)

    def codebook(self) -> Tensor:
        return F.normalize(self.vqmodel.quantize.embedding.weight.float(), dim=1)

    def decode(self, tokens: Tensor) -> Tensor:
        return self.vqmodel.decode(tokens)

    def encode(self, pixels: Tensor) -> Tensor:
        # Janus's authors quantise on the unit sphere, and transformers' `encode` does not.
        z = self.vqmodel.quant_conv(self.vqmodel.encoder(pixels.to(self.table)))
        return (z.flatten(2).mT.float() @ self.codebook().T).argmax(-1)

    def side(self) -> int:
        return self.grid * 2 ** (len(self.vqmodel.config.channel_multiplier) - 1)
