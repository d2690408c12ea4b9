"""LlamaGen's transformer, class- and text-conditional."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Attend, ImageModel, Prefix, Prompt, Rotate, Shape
from .captions import Captions
from .layers import Block, add_norm, fused

EPS = 1e-5


@fused
def _turns(positions: Tensor, grid: int, head_dim: int) -> Tensor:
    """[R,M] to cos and sin, [2,R,M,1,D/2]. Half the pairs turn with the row, half the column."""
    pairs = head_dim // 4
    rates = 10000.0 ** (-torch.arange(pairs, device=positions.device) / pairs)
    cell = torch.stack([positions // grid, positions % grid], -1)
    angles = (cell[..., None] * rates).flatten(2)[:, :, None]
    # LlamaGen's table is zero at conditioning positions, and its weights were trained on that.
    return torch.stack([angles.cos(), angles.sin()]) * (positions >= 0)[..., None, None]


@fused
def _rotate(q: Tensor, k: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = turns
    a, b = torch.cat([q, k], 2).float().unflatten(-1, (-1, 2)).unbind(-1)
    both = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(q.dtype)
    return both[:, :, : q.shape[2]], both[:, :, q.shape[2] :]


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
        self.uncond_embedding = nn.Parameter(torch.randn(slots, inputs) * inputs**-0.5)
        fc1, fc2 = nn.Linear(inputs, width, bias=False), nn.Linear(width, width, bias=False)
        self.cap_proj = nn.ModuleDict({"fc1": fc1, "fc2": fc2})

    def forward(self, captions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        null = self.uncond_embedding
        padding = [len(null) - len(caption) for caption in captions]
        rows = [F.pad(c.to(null), (0, 0, n, 0)) for c, n in zip(captions, padding, strict=True)]
        x = self.cap_proj["fc1"](torch.stack(rows + [null] * len(rows)))
        start = torch.tensor(padding * 2, device=null.device)  # the null caption borrows the mask
        return self.cap_proj["fc2"](F.gelu(x, approximate="tanh")), start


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
    ) -> None:
        super().__init__()
        self.shape, self.vocabulary, self.grid, self.length = shape, vocabulary, grid, grid * grid
        self.codes, self.labels, self.caption = vocabulary, labels, caption
        self.cfg_scale, self.top_k = (4.0, 0) if labels else (7.5, 1000)
        self.tok_embeddings = nn.Embedding(vocabulary, shape.width)
        self.cls_embedding = (
            _Labels(labels, shape.width) if labels else _Captions(*caption, shape.width)
        )
        self.layers = nn.ModuleList(Block(shape, EPS) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, EPS)
        self.output = nn.Linear(shape.width, vocabulary, bias=False)
        self.captions: Captions | None = None

    def check(self, prompt: Prompt) -> None:
        if self.labels or not isinstance(prompt, Tensor):
            super().check(prompt)
            if self.captions is not None:
                self.captions.load()
        elif prompt.shape[1:] != self.caption[1:] or not 0 < len(prompt) <= self.caption[0]:
            slots, width = self.caption
            raise ValueError(f"a caption must be [1 to {slots}, {width}], not {[*prompt.shape]}")

    def condition(self, prompts: Sequence[Prompt]) -> Prefix:
        embeds, start = self.cls_embedding([self._read(prompt) for prompt in prompts])
        zeros = torch.zeros_like(start)
        return Prefix(embeds, start, zeros, zeros[:, None].expand(-1, embeds.shape[1]), zeros)

    def _read(self, prompt: Prompt) -> Prompt:
        if not isinstance(prompt, str):
            return prompt
        if self.captions is None:
            raise ValueError("this model has no text encoder; give captions as tensors of states")
        return self.captions(prompt)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tok_embeddings(tokens)

    def rotary(self, positions: Tensor) -> Rotate:
        turns = _turns(positions, self.grid, self.shape.head_dim)
        return lambda q, k: _rotate(q, k, turns)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        rotate, change = self.rotary(positions), torch.zeros_like(x)
        for index, layer in enumerate(self.layers):
            x, change = layer(x, change, rotate, attend, index)
        return add_norm(x, change, self.norm.weight, EPS)[1]

    def head(self, states: Tensor, index: Tensor) -> Tensor:
        return self.output(states)
