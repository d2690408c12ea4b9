"""The Llama block that every family and the drafter share, and its checkpoints' key names."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lantern_kernels as lk
from lantern_kernels.nn import HeadNorms, Rotary, Rotation, WholeBlocks, add_norm, linear, swiglu

from .base import Context, Shape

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


class Linear(nn.Linear):
    """On a CPU, inference runs the `cpu` back end's product, which is quick for a few rows."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class HeadNorm(nn.Module):
    """The weights of Chameleon's layer norm over one head: a gain and a bias for each head."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads, head_dim))
        self.bias = nn.Parameter(torch.zeros(heads, head_dim))


class Attention:
    """One pass over inputs like `x` [R,M,...]. What its layers share is made once, here."""

    def __init__(self, context: Context, rotary: Rotary, x: Tensor) -> None:
        self.context, self.width, tree = context, 2 * rotary.rates.shape[0], context.tree
        self.whole: WholeBlocks | None = None  # on a CPU, a quicker way to run each block
        if tree is None:
            self.rotation = Rotation(rotary, context.shift)
            slots = torch.arange(x.shape[1], device=context.start.device)
            query, start = slots[:, None], context.start[:, None, None, None]
            self.seen = ((slots <= query) & (slots >= start)) | (slots == query)  # padding: itself
        elif context.cache is None or context.root is None:
            raise ValueError("a context with a tree needs a cache and a root")
        else:
            depth = tree.to(context.root.device).depth
            self.rotation = Rotation(rotary, context.shift, context.root, depth)
            if WholeBlocks.serve(x):
                self.whole = WholeBlocks(self.rotation, context.cache, tree, context.start)

    def __call__(self, qkv: Tensor, layer: int, kv_heads: int, norms: HeadNorms | None) -> Tensor:
        """[R,M,(H+2*Hkv)*D] to [R,M,H*D]."""
        (rows, count, _), (start, _, cache, tree, root) = qkv.shape, self.context
        if cache is None:
            cache, layer = qkv.new_empty((1, 2, rows, kv_heads, count, self.width)), 0
        q = self.rotation.rotate_and_store(qkv, cache, layer, norms)
        k, v = cache[layer].unbind()
        if tree is None:
            k, v, grouped = k[:, :, :count], v[:, :, :count], q.shape[1] != kv_heads
            out = F.scaled_dot_product_attention(q, k, v, self.seen, enable_gqa=grouped)
        else:
            assert root is not None
            out = lk.tree_attention(q, k, v, tree, root, start=start)
        return out.transpose(1, 2).flatten(2)


class Block(nn.Module):
    """Nine launches: four products, two norms, the rotation, attention and the activation."""

    def __init__(
        self,
        shape: Shape,
        eps: float,
        *,
        input_norm: bool = True,
        head_norm: bool = False,
        attention_bias: bool = False,
        mlp_bias: bool = False,
    ) -> None:
        super().__init__()
        _, heads, kv_heads, head_dim, width, inner = shape
        self.eps, self.kv_heads = eps, kv_heads
        self.attention_norm = nn.RMSNorm(width, eps) if input_norm else None
        self.qkv = Linear(width, (heads + 2 * kv_heads) * head_dim, attention_bias)
        self.q_norm = HeadNorm(heads, head_dim) if head_norm else None
        self.k_norm = HeadNorm(kv_heads, head_dim) if head_norm else None
        self.out = Linear(heads * head_dim, width, attention_bias)
        self.ffn_norm = nn.RMSNorm(width, eps)
        self.gate_up = Linear(width, 2 * inner, mlp_bias)
        self.down = Linear(inner, width, mlp_bias)

    def forward(
        self, x: Tensor, change: Tensor | None, attention: Attention, layer: int
    ) -> tuple[Tensor, Tensor]:
        """The input is x + change, and so is the output: each addition fuses with the next norm."""
        if attention.whole and (weights := self._weights(change)):
            result = attention.whole(x, change, weights, self.eps, layer)
            if result is not None:
                return result
        if self.attention_norm is None:
            x = y = x if change is None else x + change
        else:
            x, y = add_norm(x, change, self.attention_norm.weight, self.eps)
        x, y = add_norm(x, self._attend(y, attention, layer), self.ffn_norm.weight, self.eps)
        return x, self._feed_forward(y)

    def _attend(self, x: Tensor, attention: Attention, layer: int) -> Tensor:
        q, k = self.q_norm, self.k_norm
        norms = None if q is None or k is None else HeadNorms(q.weight, q.bias, k.weight, k.bias)
        return self.out(attention(self.qkv(x), layer, self.kv_heads, norms))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(x)))

    def _weights(self, change: Tensor | None) -> list[Tensor | None] | None:
        """As `WholeBlocks` takes them. None if it would skip a hook, or a wrapper such as LoRA."""
        parts: dict[str, Any] = self._modules  # ten times quicker than a module's attributes
        first, q, k = parts.get("attention_norm"), parts.get("q_norm"), parts.get("k_norm")
        if first is None and change is not None:
            return None
        weights = [None if first is None else first.weight, parts["ffn_norm"].weight]
        for name in ("qkv", "out", "gate_up", "down"):
            product = parts[name]
            if type(product) is not Linear or product._forward_hooks or product._forward_pre_hooks:
                return None
            weights += product._parameters["weight"], product._parameters["bias"]
        return weights + (
            [None] * 4 if q is None or k is None else [q.weight, q.bias, k.weight, k.bias]
        )


class SwinBlock(Block):
    """The largest Chameleons norm each part's output, and not its input."""

    def forward(
        self, x: Tensor, change: Tensor | None, attention: Attention, layer: int
    ) -> tuple[Tensor, Tensor]:
        assert self.attention_norm is not None
        x = x if change is None else x + change
        x = (
            x
            + add_norm(
                self._attend(x, attention, layer), None, self.attention_norm.weight, self.eps
            )[1]
        )
        return x, add_norm(self._feed_forward(x), None, self.ffn_norm.weight, self.eps)[1]


def run_blocks(
    blocks: Iterable[nn.Module], norm: nn.RMSNorm, x: Tensor, rotary: Rotary, context: Context
) -> Tensor:
    """A model's pass: embeddings [R,M,width] through its blocks and its final norm."""
    attention, change = Attention(context, rotary, x), None
    for layer, block in enumerate(blocks):
        x, change = block(x, change, attention, layer)
    assert norm.eps is not None
    return add_norm(x, change, norm.weight, norm.eps)[1]
