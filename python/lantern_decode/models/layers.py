"""The Llama block that LlamaGen and the EAGLE drafter share, and its checkpoints' key names."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Attend, Rotate, Shape

# A block's weight, and the weights that it stacks in each published layout.
LLAMAGEN_KEYS = {
    "qkv": ("attention.wqkv",),
    "out": ("attention.wo",),
    "gate_up": ("feed_forward.w1", "feed_forward.w3"),
    "down": ("feed_forward.w2",),
    "attention_norm": ("attention_norm",),
    "ffn_norm": ("ffn_norm",),
}
TRANSFORMERS_KEYS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
    "attention_norm": ("input_layernorm",),
    "ffn_norm": ("post_attention_layernorm",),
    "q_norm": ("self_attn.q_norm",),
    "k_norm": ("self_attn.k_norm",),
}
Layout = Mapping[str, tuple[str, ...]]


def stack_blocks(state: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Renames every `layers.N.` entry from a published layout to `Block`'s."""
    state = dict(state)
    for layer in {key.split(".")[1] for key in state if key.startswith("layers.")}:
        for ours, theirs in layout.items():
            for kind in ("weight", "bias"):
                keys = [f"layers.{layer}.{name}.{kind}" for name in theirs]
                if all(key in state for key in keys):
                    parts = [state.pop(key) for key in keys]
                    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
                        raise ValueError(f"{' and '.join(keys)} differ in width")
                    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
                    state[f"layers.{layer}.{ours}.{kind}"] = whole
    return state


def split_blocks(state: Mapping[str, Tensor], layout: Layout, shape: Shape) -> dict[str, Tensor]:
    """The inverse of `stack_blocks`."""
    qkv = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    result = {key: value for key, value in state.items() if not key.startswith("layers.")}
    for key in state.keys() - result.keys():
        _, layer, ours, kind = key.split(".")
        names = layout[ours]
        parts = state[key].split(qkv) if len(names) == 3 else state[key].chunk(len(names))
        for name, part in zip(names, parts, strict=True):
            result[f"layers.{layer}.{name}.{kind}"] = part.clone()
    return result


def _worth_compiling(x: Tensor) -> bool:
    return x.is_cuda and not torch.is_grad_enabled()


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles an elementwise function for inference on CUDA, where launches are its whole cost.

    Compiling only these keeps start-up at seconds, and keeps the cache out of the compiler's
    sight, so that it is never copied.
    """
    compiled = functools.cache(lambda: torch.compile(function))

    @functools.wraps(function)
    def call(x: Tensor, *args: Any) -> Any:
        if not _worth_compiling(x):
            return function(x, *args)
        # Prefill, each tree level and each batch size can be a variant. Past the default limit of
        # 8, later decoders in a process would quietly run unfused.
        kernel = compiled()
        with torch._dynamo.config.patch(recompile_limit=64):
            return kernel(x, *args)

    return call


@fused
def add_norm(x: Tensor, change: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x + change
    return x, F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


@fused
def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


class HeadNorm(nn.Module):
    """Chameleon's layer norm: statistics over one head, and a gain and bias for each."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads, head_dim))
        self.bias = nn.Parameter(torch.zeros(heads, head_dim))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * self.weight + self.bias


class Block(nn.Module):
    def __init__(
        self, shape: Shape, eps: float, *, input_norm: bool = True, head_norm: bool = False
    ) -> None:
        super().__init__()
        self.eps, self.heads = eps, (shape.heads, shape.kv_heads, shape.kv_heads)
        self.attention_norm = nn.RMSNorm(shape.width, eps) if input_norm else None
        self.qkv = nn.Linear(shape.width, sum(self.heads) * shape.head_dim, bias=False)
        norm = HeadNorm if head_norm else nn.Identity
        self.q_norm = norm(shape.heads, shape.head_dim)
        self.k_norm = norm(shape.kv_heads, shape.head_dim)
        self.out = nn.Linear(shape.heads * shape.head_dim, shape.width, bias=False)
        self.ffn_norm = nn.RMSNorm(shape.width, eps)
        self.gate_up = nn.Linear(shape.width, 2 * shape.inner, bias=False)
        self.down = nn.Linear(shape.inner, shape.width, bias=False)

    def forward(
        self, x: Tensor, change: Tensor, rotate: Rotate, attend: Attend, layer: int
    ) -> tuple[Tensor, Tensor]:
        """The input is x + change, and so is the output: each addition fuses with the next norm."""
        if self.attention_norm is None:
            x = y = x + change
        else:
            x, y = add_norm(x, change, self.attention_norm.weight, self.eps)
        q, k, v = self.qkv(y).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        q, k = rotate(self.q_norm(q), self.k_norm(k))
        y = attend(layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        change = self.out(y.transpose(1, 2).flatten(2))
        x, y = add_norm(x, change, self.ffn_norm.weight, self.eps)
        return x, self.down(_swiglu(self.gate_up(y)))
