"""A model of your own, under every draft. It is plain PyTorch, and borrows the demo's weights.

Only two lines of a layer know about decoding: `context.positions` and `context.attend`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

import lantern_decode as ld
from lantern_decode import demo
from lantern_kernels.nn import Rotary

SHAPE = ld.Shape(layers=8, heads=2, kv_heads=2, head_dim=64, width=128, inner=384)
GRID = 8


def linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def inv_freq(device: torch.device | str) -> Tensor:
    return 10000 ** (-torch.arange(16, device=device) / 16)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """LlamaGen's rotation of `x` [R,H,M,D] by row and column. The class, at -1, gives zeros."""
    coordinates = torch.stack([positions // GRID, positions % GRID], -1)
    angles = (coordinates[..., None] * inv_freq(x.device)).flatten(2)
    turns = torch.polar((positions >= 0)[..., None].float(), angles)
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2)


class Layer(nn.Module):
    def __init__(self, index: int, width: int, inner: int) -> None:
        super().__init__()
        self.index = index
        self.attention_norm = nn.RMSNorm(width, 1e-5)
        self.attention = linears(wqkv=(width, 3 * width), wo=(width, width))
        self.ffn_norm = nn.RMSNorm(width, 1e-5)
        self.feed_forward = linears(w1=(width, inner), w3=(width, inner), w2=(inner, width))

    def forward(self, x: Tensor, context: ld.Context) -> Tensor:
        qkv = self.attention["wqkv"](self.attention_norm(x))
        q, k, v = qkv.unflatten(2, (3, SHAPE.heads, -1)).permute(2, 0, 3, 1, 4)
        positions = context.positions(x.shape[1])
        y = context.attend(self.index, rotate(q, positions), rotate(k, positions), v)
        x = x + self.attention["wo"](y.transpose(1, 2).flatten(2))
        y = self.ffn_norm(x)
        hidden = F.silu(self.feed_forward["w1"](y)) * self.feed_forward["w3"](y)
        return x + self.feed_forward["w2"](hidden)


class Mine(ld.ImageModel):
    cfg_scale = 2.0

    def __init__(self) -> None:
        super().__init__(SHAPE, codes=1024, grid=GRID, labels=10)
        width = SHAPE.width
        table = nn.Embedding(self.labels + 1, width)  # the last row is the null class
        self.cls_embedding = nn.ModuleDict({"embedding_table": table})
        self.tok_embeddings = nn.Embedding(self.codes, width)
        self.layers = nn.ModuleList(Layer(i, width, SHAPE.inner) for i in range(SHAPE.layers))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.output = nn.Linear(width, self.codes, bias=False)
        self.load_state_dict(load_file(demo.MODEL))
        self.pixel_decoder: Any = ld.load_model("demo", device="cpu").vq
        # Optional: an EAGLE drafter rotates as this says, and the demo's was trained so.
        self.rotary = Rotary(inv_freq("cpu").repeat(2), grid=GRID)

    def condition(self, prompts: Sequence[Any], negatives: Any = None) -> ld.Prefix:
        ids = torch.tensor([*prompts] + [self.labels] * len(prompts), device=self.device)
        embeds = self.cls_embedding["embedding_table"](ids)[:, None]
        return ld.Prefix(embeds, start=torch.zeros_like(ids), origin=torch.zeros_like(ids))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tok_embeddings(tokens)

    def forward(self, x: Tensor, context: ld.Context) -> Tensor:
        for layer in self.layers:
            x = layer(x, context)
        return self.norm(x)

    def head(self, states: Tensor, index: Tensor | None) -> Tensor:
        return self.output(states)

    def decode(self, tokens: Tensor) -> Tensor:
        return self.pixel_decoder.decode(self.to_grid(tokens))

    def codebook(self) -> Tensor:
        return self.pixel_decoder.codebook


if __name__ == "__main__":
    model = Mine().eval().requires_grad_(False)
    drafter = ld.load_drafter("demo", model)
    for draft in ("none", "recall", "jacobi", "dynamic", "static", "corrected"):
        network = drafter if draft in ("dynamic", "static", "corrected") else None
        (result,) = ld.Decoder(model, network, draft=draft).generate([8])
        print(f"{draft}: {model.length / result.steps:.2f} tokens a step, {result.image.size}")
