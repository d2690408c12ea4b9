"""LlamaGen's class-conditional model in ordinary PyTorch. It stands for a model of your own.

Nothing here uses `lantern_kernels`. A batch holds B labels, then B null labels for guidance.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from . import MODEL

__all__ = ["GPT"]

_HEAD_DIM = 64


def _rotations(grid: int) -> Tensor:
    """Complex [1+grid*grid, D/2]: zeros for the label, then half by row and half by column."""
    inv_freq = 10000.0 ** -(torch.arange(_HEAD_DIM // 4) / (_HEAD_DIM // 4))
    cells = torch.arange(grid * grid)[:, None]
    angles = torch.cat([cells // grid * inv_freq, cells % grid * inv_freq], 1)
    return F.pad(torch.polar(torch.ones_like(angles), angles), (0, 0, 1, 0))


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight


class GPT:
    """The demo model, or `weights` in LlamaGen's layout for `grid` by `grid` tokens. In fp32."""

    def __init__(
        self,
        weights: Mapping[str, Tensor] | None = None,
        grid: int = 8,
        device: torch.device | str = "cpu",
    ) -> None:
        weights = load_file(MODEL) if weights is None else weights
        self.weights = {key: value.to(device, torch.float32) for key, value in weights.items()}
        self.layers = sum(key.endswith("wqkv.weight") for key in weights)
        self.row = grid
        self.length = grid * grid
        self.rotations = _rotations(grid).to(device)
        self.cache = torch.empty(0)  # [layers,2,2B,heads,slots,D]. The label is in slot 0

    def prefill(self, labels: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Starts an image for each label. Returns logits [B,V], with and without it."""
        table = self.weights["cls_embedding.embedding_table.weight"]
        x = table[[*labels, *[len(table) - 1] * len(labels)]][:, None]
        heads = x.shape[2] // _HEAD_DIM
        self.cache = x.new_zeros(self.layers, 2, len(x), heads, 1 + self.length, _HEAD_DIM)
        cond, uncond = self._run(x, 0)[:, 0].chunk(2)
        return cond, uncond

    def __call__(self, tokens: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """A causal pass over `tokens` [B,N], from the image's token `start`. Logits are [B,N,V]."""
        x = self.weights["tok_embeddings.weight"][tokens.repeat(2, 1)]
        cond, uncond = self._run(x, 1 + start).chunk(2)
        return cond, uncond

    def _run(self, x: Tensor, first: int) -> Tensor:
        end = first + x.shape[1]
        rotations = self.rotations[first:end]
        slots = torch.arange(end, device=x.device)
        causal = None if x.shape[1] == 1 else slots <= slots[first:, None]
        for layer in range(self.layers):
            name = f"layers.{layer}."
            h = _norm(x, self.weights[name + "attention_norm.weight"])
            qkv = F.linear(h, self.weights[name + "attention.wqkv.weight"])
            q, k, v = qkv.unflatten(2, (3, -1, _HEAD_DIM)).permute(2, 0, 3, 1, 4)
            keys, values = self.cache[layer, :, :, :, :end]
            keys[:, :, first:] = _rotate(k, rotations)
            values[:, :, first:] = v
            h = F.scaled_dot_product_attention(_rotate(q, rotations), keys, values, causal)
            x = x + F.linear(
                h.transpose(1, 2).flatten(2), self.weights[name + "attention.wo.weight"]
            )

            h = _norm(x, self.weights[name + "ffn_norm.weight"])
            gate = F.linear(h, self.weights[name + "feed_forward.w1.weight"])
            up = F.linear(h, self.weights[name + "feed_forward.w3.weight"])
            x = x + F.linear(F.silu(gate) * up, self.weights[name + "feed_forward.w2.weight"])
        return F.linear(_norm(x, self.weights["norm.weight"]), self.weights["output.weight"])
