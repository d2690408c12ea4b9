"""What the decoding loop asks of a model. R rows are B prompts, then their B null prompts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .vqgan import VQGAN

Prompt = int | str | Tensor  # a class, a caption, or a caption's encoder states [length, width]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v), each [R,heads,M,D]
Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (q, k), each [R,M,heads,D]


class Shape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    width: int
    inner: int  # of the feed-forward network


class Prefix(NamedTuple):
    """The P left-padded slots that come before the image."""

    embeds: Tensor  # [R,P,width]
    start: Tensor  # [R]: the first slot that is not padding
    origin: Tensor  # [R]: the position of the image's first token
    drafter_ids: Tensor  # [R,P]: the tokens that a drafter reads in these slots
    drafter_start: Tensor  # [R]: `start`, as the model's drafters were trained to see it

    def rows(self, index: Tensor | slice) -> "Prefix":
        return Prefix(*(field[index] for field in self))


def causal(start: Tensor) -> Attend:
    """Attention over whole left-padded sequences. A padded slot sees only itself."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        slots = torch.arange(q.shape[2], device=q.device)
        query = slots[:, None]
        seen = ((slots <= query) & (slots >= start[:, None, None, None])) | (slots == query)
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=q.shape[1] != k.shape[1])

    return attend


class ImageModel(nn.Module, ABC):
    """Tokens are compact ids: the codebook's codes, then any that the model forces."""

    shape: Shape
    vocabulary: int
    codes: int  # how many of the vocabulary are the codebook's
    grid: int  # codes along a side of the image
    length: int  # tokens an image
    cfg_scale: float  # the authors' sampling settings
    top_k: int
    labels: int = 0  # classes; 0 for a model that reads captions
    needs_vq = True  # a family with a tokenizer of its own overrides codebook, decode, encode, side

    def __init__(self) -> None:
        super().__init__()
        self.vq: VQGAN | None = None

    @abstractmethod
    def condition(self, prompts: Sequence[Prompt]) -> Prefix: ...

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """[R,M] to [R,M,width]."""

    @abstractmethod
    def rotary(self, positions: Tensor) -> Rotate:
        """The rotation of queries and keys at `positions` [R,M]. Drafters share it."""

    @abstractmethod
    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Embeddings [R,M,width] to final normed states. `attend` owns the mask and the cache."""

    @abstractmethod
    def head(self, states: Tensor, index: Tensor) -> Tensor:
        """Logits [R,M,vocabulary] for the image's tokens number `index` [R,M]."""

    def vqgan(self) -> VQGAN:
        if self.vq is None:
            raise ValueError("this model keeps its pixel decoder in a VQGAN file; name that as vq")
        return self.vq

    def codebook(self) -> Tensor:
        """[codes,D], as the pixel decoder sees it."""
        return self.vqgan().codebook

    def decode(self, tokens: Tensor) -> Tensor:
        """[B,length] to pixels [B,3,side,side] in about [-1, 1]."""
        return self.vqgan().decode(self.to_grid(tokens))

    def encode(self, pixels: Tensor) -> Tensor:
        return self.from_grid(self.vqgan().encode(pixels))

    def side(self) -> int:
        """The image's height and width in pixels."""
        return self.grid * self.vqgan().stride

    def to_grid(self, tokens: Tensor) -> Tensor:
        """[B,length] to the codes [B,grid,grid]."""
        return tokens.unflatten(1, (self.grid, self.grid))

    def from_grid(self, codes: Tensor) -> Tensor:
        return codes.reshape(-1, self.length)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def check(self, prompt: Prompt) -> None:
        """Raises ValueError unless `condition` can take `prompt`."""
        if not self.labels:
            if not isinstance(prompt, str):
                raise ValueError(f"this model takes a text prompt, not the label {prompt!r}")
        elif isinstance(prompt, bool) or not isinstance(prompt, int):
            raise ValueError(f"this model takes a class label, not the prompt {prompt!r}")
        elif not 0 <= prompt < self.labels:
            raise ValueError(f"label {prompt} is not between 0 and {self.labels - 1}")

    @property
    def drafter_vocabulary(self) -> int:
        return self.vocabulary

    def drafter_ids(self, tokens: Tensor) -> Tensor:
        """Compact ids as rows of `drafter_embedding()`."""
        return tokens

    def drafter_embedding(self) -> Tensor:
        """The embedding table that a new drafter starts with."""
        return self.embed(torch.arange(self.vocabulary, device=self.device)[None])[0]

    def states(self, prefix: Prefix, tokens: Tensor) -> Tensor:
        """Teacher forcing: [R,P+T,width] for `tokens` [R,T]. Slot P - 1 + i predicts token i."""
        x = torch.cat([prefix.embeds, self.embed(tokens)], 1)
        slots = torch.arange(x.shape[1], device=x.device) - prefix.embeds.shape[1]
        return self(x, prefix.origin[:, None] + slots, causal(prefix.start))
