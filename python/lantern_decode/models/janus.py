"""Janus-Pro, whose image tokens have their own embedding and head."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lantern_kernels.nn import gelu

from ..errors import BadValue
from .backbone import Backbone
from .grids import Grid, square
from .products import Head, Linear, take


class _Network(nn.Module):
    """transformers' products, with an activation between each two, on our own operations."""

    def __init__(self, source: Any, layers: list[Any], config: Any, last: type[Linear]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(take(layer.weight, layer.bias) for layer in layers[:-1])
        self.last = take(layers[-1].weight, layers[-1].bias, last)
        self.activation = gelu if config.hidden_act == "gelu" else source.activation_fn

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.activation(layer(x))
        return self.last(x)


class Janus(Backbone):
    architecture = "JanusForConditionalGeneration"
    special_tokens = ("bos_token", "boi_token")
    cfg_scale = 5.0
    strips_prompts = True  # as its authors do. Run folders of formats 1 and 2 were drawn without.
    table: Tensor  # [codes,width]

    def __init__(self, model: Any, tokenizer: Any) -> None:
        parts = model.model
        codes = parts.generation_embeddings.weight
        grid = parts.vqmodel.config.num_patches
        super().__init__(parts.language_model, tokenizer, codes=len(codes), grid=grid)
        self.vqmodel = parts.vqmodel
        config = parts.vqmodel.config
        head = parts.generation_head
        self.output = _Network(head, [head.proj_out, head.vision_head], config, Head)
        # The aligner sees one token at a time, so its results can be a table.
        source = parts.generation_aligner
        aligner = _Network(source, [source.fc1, *source.hidden_layers], config, Linear)
        self.register_buffer("table", aligner(codes))
        stored = model.generation_config.pad_token_id
        self.blank = tokenizer.pad_token_id if stored is None else stored

    @classmethod
    def wrap(cls, model: Any, tokenizer: Any, grid: Grid | None) -> "Janus":
        wrapped = cls(model, tokenizer)
        if grid is not None and square(grid, "Janus-Pro") != wrapped.grid:
            raise BadValue(f"its grid is fixed at {wrapped.grid}, not {grid}")
        return wrapped

    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        if self.strips_prompts:
            prompt = prompt.strip()
        text = f"<|User|>: {prompt}\n\n<|Assistant|>:{self.tokenizer.boi_token}"
        ids = [self.tokenizer.bos_token_id, *self.text_ids(text)]
        return ids, [ids[0], *[self.blank] * (len(ids) - 2), ids[-1]]

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.table)

    def head(self, states: Tensor, index: Tensor | None) -> Tensor:
        return self.output(states)

    def codebook(self) -> Tensor:
        return F.normalize(self.vqmodel.quantize.embedding.weight.float(), dim=1)

    def decode(self, tokens: Tensor) -> Tensor:
        return self.vqmodel.decode(tokens)

    def encode(self, pixels: Tensor) -> Tensor:
        # Janus's authors quantise on the unit sphere, and transformers' `encode` does not.
        z = self.vqmodel.quant_conv(self.vqmodel.encoder(pixels.to(self.table)))
        return (z.flatten(2).mT.float() @ self.codebook().T).argmax(-1)

    def stride(self) -> int:
        return 2 ** (len(self.vqmodel.config.channel_multiplier) - 1)
