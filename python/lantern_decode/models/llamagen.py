"""LlamaGen's transformer, class- and text-conditional."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lantern_kernels.nn import Rotary, gelu

from ..errors import BadValue
from .base import Context, ImageModel, Prefix, Prompt, Shape, inv_freq
from .captions import Captions
from .layers import Block
from .products import Head, Linear
from .stack import run_blocks


class _Labels(nn.Module):
    def __init__(self, labels: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(labels + 1, width)  # the last row is the null class

    def forward(self, labels: Sequence[int]) -> tuple[Tensor, Tensor]:
        table = self.embedding_table.weight
        ids = torch.tensor([*labels] + [len(table) - 1] * len(labels), device=table.device)
        return self.embedding_table(ids)[:, None], torch.zeros_like(ids)


class _Captions(nn.Module):
    def __init__(self, slots: int, inputs: int, width: int) -> None:
        super().__init__()
        self.uncond_embedding = nn.Parameter(torch.empty(slots, inputs))
        nn.init.normal_(self.uncond_embedding, std=inputs**-0.5)
        self.cap_proj = nn.ModuleDict()
        self.cap_proj["fc1"] = Linear(inputs, width, bias=False)
        self.cap_proj["fc2"] = Linear(width, width, bias=False)

    def forward(self, captions: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """B captions, then B negative ones. None is the null caption."""
        null = self.uncond_embedding
        count = len(captions) // 2
        rows: list[Tensor] = []
        padding: list[int] = []
        for row, caption in enumerate(captions):
            if caption is None:  # it borrows its prompt's mask, as in training
                padding.append(padding[row - count])
                rows.append(null)
            else:
                padding.append(len(null) - len(caption))
                rows.append(F.pad(caption.to(null), (0, 0, padding[row], 0)))
        hidden = gelu(self.cap_proj["fc1"](torch.stack(rows)), approximate="tanh")
        return self.cap_proj["fc2"](hidden), torch.tensor(padding, device=null.device)


class LlamaGen(ImageModel):
    """Give `labels`, or `caption` as (slots, width of the text encoder's states)."""

    def __init__(
        self,
        shape: Shape,
        vocabulary: int,
        grid: int,
        *,
        labels: int = 0,
        caption: tuple[int, int] = (120, 2048),
        eps: float = 1e-5,
        rope_base: float = 10000.0,
    ) -> None:
        super().__init__(shape, codes=vocabulary, grid=grid, labels=labels)
        self.caption = caption
        self.cfg_scale = 4.0 if labels else 7.5
        self.top_k = 0 if labels else 1000
        self.tok_embeddings = nn.Embedding(vocabulary, shape.width)
        self.cls_embedding = (
            _Labels(labels, shape.width) if labels else _Captions(*caption, shape.width)
        )
        self.layers = nn.ModuleList(Block(shape, eps) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, eps)
        self.output = Head(shape.width, vocabulary, bias=False)
        self.captions: Captions | None = None
        # Conditioning positions are negative. LlamaGen's table is zero there, and so is ours.
        self.rotary = Rotary(inv_freq(shape.head_dim // 4, rope_base).repeat(2), grid=grid)

    def check(self, prompt: Prompt) -> None:
        if self.labels or not isinstance(prompt, Tensor):
            super().check(prompt)
            if isinstance(prompt, str):
                self._encoder().encode(prompt)
        elif prompt.shape[1:] != self.caption[1:] or not 0 < len(prompt) <= self.caption[0]:
            slots, width = self.caption
            raise BadValue(f"a caption must be [1 to {slots}, {width}], not {[*prompt.shape]}")

    def truncates(self, prompt: Prompt) -> bool:
        return isinstance(prompt, str) and bool(self._encoder().encode(prompt).overflowing)

    def condition(
        self, prompts: Sequence[Prompt], negatives: Sequence[Prompt | None] | None = None
    ) -> Prefix:
        negatives = self.negatives(prompts, negatives)
        rows = prompts if self.labels else [*prompts, *negatives]
        embeds, start = self.cls_embedding(
            [self._encoder()(x) if isinstance(x, str) else x for x in rows]
        )
        return Prefix(embeds, start, torch.zeros_like(start))

    def _encoder(self) -> Captions:
        if self.captions is None:
            raise BadValue("this model has no text encoder; give captions as tensors of states")
        return self.captions

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tok_embeddings(tokens)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return run_blocks(self.layers, self.norm, x, self.rotary, context)

    def head(self, states: Tensor, index: Tensor | None) -> Tensor:
        return self.output(states)
