"""What the decoding loop asks of a model. R rows are B prompts, then their B null prompts."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

import lantern_kernels as lk
from lantern_kernels.nn import Rotary

from ..io import images
from .vqgan import VQGAN

Prompt = int | str | Tensor  # a class, a caption, or a caption's encoder states [length, width]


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

    @property
    def shift(self) -> Tensor:
        """[R]: a slot's position minus its number, when the prefix begins at slot 0."""
        return self.origin - self.embeds.shape[1]


class Context(NamedTuple):
    """Where a pass's inputs stand, and what they attend to. Its [R] tensors are int64.

    With no `tree`, the inputs are whole left-padded sequences from slot 0, each slot sees those
    before it, and slot s has position s + shift. Otherwise they are the tree's last M nodes: node n
    goes in slot root + n, has position root + depth[n] + shift, and sees the slots before the
    root and its own ancestors.
    """

    start: Tensor  # [R]: the first slot that is not padding
    shift: Tensor  # [R]
    cache: Tensor | None = None  # [layers,2,R,Hkv,S,D], which the pass writes. A tree needs one.
    tree: lk.Tree | None = None  # [N] or [R,N]
    root: Tensor | None = None  # [R]: the slot of the tree's node 0


class ImageModel(nn.Module, ABC):
    """Tokens are compact ids: the codebook's codes, then any that the model forces."""

    shape: Shape
    vocabulary: int
    codes: int  # how many of the vocabulary are the codebook's
    grid: int  # codes along a side of the image
    row_end: int = 0  # tokens that the model forces after each row of codes
    length: int  # tokens an image
    cfg_scale: float  # the authors' sampling settings
    top_k: int
    labels: int = 0  # classes; 0 for a model that reads captions
    forced: Tensor | None  # [length]: the token that each position must take, or -1
    needs_vq = True  # a family with a tokenizer of its own overrides codebook, decode, encode, side
    _rotary: Rotary  # as the family set it
    _placed: Rotary  # its copy on the device that the model was last on

    def __init__(self) -> None:
        super().__init__()
        self.vq: VQGAN | None = None
        self.register_buffer("forced", None)

    @property
    def rotary(self) -> Rotary:
        """The rotation of queries and keys, on the model's device. Drafters share it.

        A family sets it once, with rates on the CPU. They are no buffer, which `to` would round.
        """
        device = self.device
        if self._placed.rates.device != device:
            with torch.inference_mode(False):
                self._placed = self._rotary._replace(rates=self._rotary.rates.to(device))
        return self._placed

    @rotary.setter
    def rotary(self, rotary: Rotary) -> None:
        self._rotary = self._placed = rotary

    @abstractmethod
    def condition(
        self, prompts: Sequence[Prompt], negatives: Sequence[Prompt | None] | None = None
    ) -> Prefix:
        """The B prompts' rows, then for each its negative prompt's, or else the null prompt's."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """[R,M] to [R,M,width]."""

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Embeddings [R,M,width] to final normed states."""

    @abstractmethod
    def head(self, states: Tensor, index: Tensor | None) -> Tensor:
        """Logits [R,M,vocabulary] for the image's tokens number `index` [R,M].

        Only a model with `forced` tokens reads `index`.
        """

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

    def tokenize(self, image: Image.Image | str | os.PathLike[str]) -> list[int]:
        """The `length` tokens of a picture, or of an image file, row by row.

        The picture's central square is resized to `side()` pixels. The first tokens make a
        `Request`'s `prefix`.
        """
        if isinstance(image, (str, os.PathLike)):
            with Image.open(image) as opened:
                return self.tokenize(opened)
        if not isinstance(image, Image.Image):
            raise TypeError(f"image must be a PIL image or a path, not {type(image).__name__}")
        pixels = images.to_pixels(images.square(image, self.side()))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.encode(pixels[None])[0].tolist()

    @property
    def grid_size(self) -> tuple[int, int]:
        """The rows and columns of codes."""
        return self.grid, self.grid

    def image_size(self) -> tuple[int, int]:
        """The height and width in pixels."""
        return self.side(), self.side()

    def truncates(self, prompt: Prompt) -> bool:
        """Whether `condition` reads only the beginning of `prompt`."""
        return False

    def side(self) -> int:
        """The image's height and width in pixels."""
        return self.grid * self.vqgan().stride

    def to_grid(self, tokens: Tensor) -> Tensor:
        """[B,length] to the codes [B,grid,grid]."""
        return tokens.unflatten(1, (self.grid, self.grid))

    def from_grid(self, codes: Tensor) -> Tensor:
        return codes.reshape(-1, self.length)

    @property
    def row(self) -> int:
        """Tokens a row of the image, the forced ones included."""
        return self.grid + self.row_end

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

    def check_negative(self, negative: Prompt | None) -> None:
        """Raises ValueError unless `condition` can take `negative`."""
        if negative is None:
            return
        if self.labels:
            raise ValueError("this model takes a class label, so it has no negative prompt")
        self.check(negative)

    def negatives(
        self, prompts: Sequence[Prompt], negatives: Sequence[Prompt | None] | None
    ) -> list[Prompt | None]:
        """`condition`'s argument, checked, with an entry for each prompt. Blank text is None."""
        if negatives is None:
            return [None] * len(prompts)
        if len(negatives) != len(prompts):
            raise ValueError(f"there are {len(negatives)} negatives for {len(prompts)} prompts")
        for negative in negatives:
            self.check_negative(negative)
        return [None if isinstance(n, str) and not n.strip() else n for n in negatives]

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
        return self(x, Context(prefix.start, prefix.shift))
