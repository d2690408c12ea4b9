"""What the decoding loop asks of a model. R rows are B prompts, then their B null prompts."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import lantern_kernels as lk
from lantern_kernels.nn import Rotary

from ..errors import BadType, BadValue
from ..io import images
from . import products
from .grids import Grid, check_grid, grid_size
from .vqgan import VQGAN

Prompt = int | str | Tensor  # a class, a caption, or a caption's encoder states [length, width]


class Shape(NamedTuple):
    """A transformer's sizes. They set its KV cache's, and those of a drafter trained for it."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    width: int
    inner: int  # of the feed-forward network


class Prefix(NamedTuple):
    """The prompts of R rows, left-padded to the P cache slots that come before the image."""

    embeds: Tensor  # [R,P,width]
    start: Tensor  # int64 [R]: the first slot that is not padding
    origin: Tensor  # int64 [R]: the position of the image's first token
    ids: Tensor | None = None  # [R,P]: the tokens that were embedded, if the prompts are tokens

    def rows(self, index: Tensor | slice) -> "Prefix":
        """The prefix of some of the rows."""
        ids = None if self.ids is None else self.ids[index]
        return Prefix(self.embeds[index], self.start[index], self.origin[index], ids)

    @property
    def shift(self) -> Tensor:
        """[R]: a slot's position minus its number."""
        return self.origin - self.embeds.shape[1]


class Context(NamedTuple):
    """Where a pass's M inputs stand, and what they attend to. Use `positions` and `attend`.

    With no `tree`, the inputs are whole left-padded sequences from slot 0, and each slot sees those
    before it. Otherwise they are the tree's last M nodes: node n goes in slot root + n, and sees
    the slots before the root and its own ancestors.
    """

    start: Tensor  # int64 [R]: the first slot that is not padding
    shift: Tensor  # int64 [R]: a slot's position minus its number
    cache: Tensor | None = None  # [layers,2,R,Hkv,S,D], which the pass writes. A tree needs one.
    tree: lk.Tree | None = None  # [N] or [R,N]
    root: Tensor | None = None  # int64 [R]: the slot of the tree's node 0

    def positions(self, count: int) -> Tensor:
        """The positions [R,M] of `count` inputs.

        Padding may lie below 0 and unused nodes past the image's end, so clamp a table's index.
        """
        if self.tree is None:
            return self.shift[:, None] + torch.arange(count, device=self.shift.device)
        assert self.root is not None
        depth = self.tree.to(self.root.device).depth
        return (self.root + self.shift)[:, None] + depth[..., -count:]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Caches `k` and `v` [R,Hkv,M,D], and returns attention [R,H,M,D] for `q` [R,H,M,D]."""
        count = q.shape[2]
        slots = torch.arange(count, device=q.device)
        if self.tree is None:
            if self.cache is not None:
                self.cache[layer, :, :, :, :count] = torch.stack([k, v])
            query = slots[:, None]
            seen = (slots <= query) & (slots >= self.start[:, None, None, None])
            group = q.shape[1] // k.shape[1]
            k = k.repeat_interleave(group, 1)
            v = v.repeat_interleave(group, 1)
            # Padding sees itself, so that its softmax is defined.
            return F.scaled_dot_product_attention(q, k, v, seen | (slots == query))
        assert self.cache is not None and self.root is not None
        keys, values = self.cache[layer].unbind()
        slots = self.root[:, None] + (self.tree.parents.shape[-1] - count) + slots
        index = slots[:, None, :, None].expand_as(k)
        keys.scatter_(2, index, k)
        values.scatter_(2, index, v)
        return lk.tree_attention(q, keys, values, self.tree, self.root, start=self.start)


class ImageModel(nn.Module, ABC):
    """An autoregressive image model. A subclass defines `condition`, `embed`, `forward`, `head`.

    For pictures it also defines `decode`, for relaxed rules `codebook`, and for `tokenize` `encode`
    and `stride`. `embed`, `forward` and `head` may run in a captured graph, so they must not read a
    tensor's values on the host.

    Args:
        shape: the transformer's sizes.
        codes: the size of the codebook.
        grid: the codes along a side of the image, or its (rows, columns).
        labels: the number of classes, or 0 for a model that reads captions.

    Attributes:
        cfg_scale, top_k: the default sampling settings.
        vocabulary: the number of tokens: the codes, then any that the image's format forces.
        length: the tokens of an image, row by row.
        row_end: the forced tokens after each row of codes.
        forced: None, or [length]: the token that each position must take, or -1.
    """

    cfg_scale: float = 1.0
    top_k: int = 0
    forced: Tensor | None
    _placed_rotary: Rotary  # on the device that the model was last on

    def __init__(self, shape: Shape, *, codes: int, grid: Grid, labels: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.codes = codes
        self.grid = check_grid(grid)
        self.labels = labels
        self.vocabulary = codes
        self.length = self.grid_size[0] * self.grid_size[1]
        self.row_end = 0
        self.register_buffer("forced", None)
        self.vq: VQGAN | None = None
        self.rotary = Rotary(inv_freq(shape.head_dim // 2))

    @abstractmethod
    def condition(
        self, prompts: Sequence[Prompt], negatives: Sequence[Prompt | None] | None = None
    ) -> Prefix:
        """The B prompts' rows, then for each its negative prompt's, or else the null prompt's."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """Tokens [R,M] to embeddings [R,M,width]."""

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Embeddings [R,M,width] to final normed hidden states [R,M,width]."""

    @abstractmethod
    def head(self, states: Tensor, index: Tensor | None) -> Tensor:
        """Logits [R,M,vocabulary] in fp32, for the image's tokens number `index` [R,M].

        Only a model with `forced` tokens reads `index`, to mask what may not stand there.
        """

    def codebook(self) -> Tensor:
        """[codes,D], as the pixel decoder sees it."""
        return self._vqgan().codebook

    def decode(self, tokens: Tensor) -> Tensor:
        """Tokens [B,length] to pixels [B,3,height,width] in about [-1, 1]."""
        return self._vqgan().decode(self.to_grid(tokens))

    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels [B,3,height,width] in [-1, 1] to tokens [B,length]."""
        return self.from_grid(self._vqgan().encode(pixels))

    def stride(self) -> int:
        """The pixels along a side of one code."""
        return self._vqgan().stride

    def _vqgan(self) -> VQGAN:
        if self.vq is not None:
            return self.vq
        if self.needs_vq:
            raise BadValue("this model keeps its pixel decoder in a VQGAN file; name that as vq")
        raise BadValue(f"for this, {type(self).__name__} must define codebook, encode and stride")

    @property
    def needs_vq(self) -> bool:
        """Whether its pixels come from a separate VQGAN, `vq`."""
        return type(self).decode is ImageModel.decode

    def check(self, prompt: Prompt) -> None:
        """Raises ValueError unless `condition` can take `prompt`."""
        if self.labels:
            if isinstance(prompt, bool) or not isinstance(prompt, int):
                raise BadValue(f"this model takes a class label, not the prompt {prompt!r}")
            if not 0 <= prompt < self.labels:
                raise BadValue(f"label {prompt} is not between 0 and {self.labels - 1}")
            return
        if not isinstance(prompt, str):
            raise BadValue(f"this model takes a text prompt, not the label {prompt!r}")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            found = f"character {error.start + 1} is the lone surrogate {prompt[error.start]!a}"
            raise BadValue(f"the prompt is not valid Unicode: its {found}") from None

    def check_negative(self, negative: Prompt | None) -> None:
        """Raises ValueError unless `condition` can take `negative`."""
        if negative is None:
            return
        if self.labels:
            raise BadValue("this model takes a class label, so it has no negative prompt")
        self.check(negative)

    def negatives(
        self, prompts: Sequence[Prompt], negatives: Sequence[Prompt | None] | None
    ) -> list[Prompt | None]:
        """`condition`'s argument, checked, with an entry for each prompt. Blank text is None."""
        if negatives is None:
            return [None] * len(prompts)
        if len(negatives) != len(prompts):
            raise BadValue(f"there are {len(negatives)} negatives for {len(prompts)} prompts")
        for negative in negatives:
            self.check_negative(negative)
        return [None if isinstance(n, str) and not n.strip() else n for n in negatives]

    def truncates(self, prompt: Prompt) -> bool:
        """Whether `condition` reads only the beginning of `prompt`."""
        return False

    def states(self, prefix: Prefix, tokens: Tensor) -> Tensor:
        """Teacher forcing: [R,P+T,width] for `tokens` [R,T]. Slot P - 1 + i predicts token i."""
        x = torch.cat([prefix.embeds, self.embed(tokens)], 1)
        return self(x, Context(prefix.start, prefix.shift))

    def tokenize(self, image: Image.Image | str | os.PathLike[str]) -> list[int]:
        """The `length` tokens of a picture, or of an image file, row by row.

        The picture's center is cropped and resized to `image_size()`. The first tokens make a
        `Request`'s `prefix`.
        """
        if isinstance(image, (str, os.PathLike)):
            with Image.open(image) as opened:
                return self.tokenize(opened)
        if not isinstance(image, Image.Image):
            raise BadType(f"image must be a PIL image or a path, not {type(image).__name__}")
        pixels = images.to_pixels(images.fit(image, *self.image_size()))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.encode(pixels[None])[0].tolist()

    def to_grid(self, tokens: Tensor) -> Tensor:
        """Tokens [B,length] to the codes [B,rows,columns]."""
        rows, columns = self.grid_size
        return tokens[:, : rows * self.row].unflatten(1, (rows, self.row))[..., :columns]

    def from_grid(self, codes: Tensor) -> Tensor:
        """Codes [B,rows,columns] to tokens [B,length]."""
        if self.forced is None:
            return codes.reshape(-1, self.length)
        tokens = self.forced.repeat(len(codes), 1)
        self.to_grid(tokens).copy_(codes.reshape(-1, *self.grid_size))
        return tokens

    def image_size(self) -> tuple[int, int]:
        """The image's height and width in pixels."""
        rows, columns = self.grid_size
        return rows * self.stride(), columns * self.stride()

    @property
    def grid_size(self) -> tuple[int, int]:
        """The rows and columns of codes. `grid` is one number where they are equal."""
        return grid_size(self.grid)

    @property
    def row(self) -> int:
        """The tokens of one row of the image, the forced ones included."""
        return self.grid_size[1] + self.row_end

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """Of its activations and its KV cache."""
        return next(self.parameters()).dtype

    @property
    def weight_dtype(self) -> torch.dtype:
        """As `load_model` takes it: int16 where the products are of integers, else `dtype`."""
        return products.weight_dtype(self)

    @property
    def batch_invariant(self) -> bool:
        """Whether its logits have the same bits in any tree and batch, and on any threads."""
        return products.batch_invariant(self)

    @property
    def rotary(self) -> Rotary:
        """The rotation of queries and keys, on the model's device. The default is Llama's."""
        device = self.device
        if self._placed_rotary.rates.device != device:
            with torch.inference_mode(False):
                self._placed_rotary = self._rotary._replace(rates=self._rotary.rates.to(device))
        return self._placed_rotary

    @rotary.setter
    def rotary(self, rotary: Rotary) -> None:
        self._rotary = rotary  # no buffer, which `to` would round
        self._placed_rotary = rotary


def inv_freq(pairs: int, base: float = 10000.0) -> Tensor:
    """A rotary embedding's angles a position, in fp32 whatever the default dtype."""
    return base ** (-torch.arange(pairs, dtype=torch.float32, device="cpu") / pairs)
