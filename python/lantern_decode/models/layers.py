"""The Llama block that every family and the drafter share, and its checkpoints' key names."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lantern_kernels as lk
from lantern_kernels.nn import HeadNorms, Rotary, Rotation, add_norm, swiglu

from ..errors import BadValue
from ..io import checkpoints
from .base import Context, Shape
from .products import FLOATS, Linear, activation_dtype, packs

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


def _group(state: Mapping[str, Tensor], layout: Layout) -> dict[str, list[Tensor]]:
    """Under each of `Block`'s names, the weights of a published layout that it stacks."""
    groups = {key: [value] for key, value in state.items()}
    for layer in {key.split(".")[1] for key in state if key.startswith("layers.")}:
        for ours, theirs in layout.items():
            for kind in ("weight", "bias"):
                keys = [f"layers.{layer}.{name}.{kind}" for name in theirs]
                if all(key in state for key in keys):
                    parts = [groups.pop(key)[0] for key in keys]
                    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
                        raise BadValue(f"{' and '.join(keys)} differ in width")
                    groups[f"layers.{layer}.{ours}.{kind}"] = parts
    return groups


def _stack(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def stack_blocks(state: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Renames every `layers.N.` entry from a published layout to `Block`'s."""
    return {key: _stack(parts) for key, parts in _group(state, layout).items()}


def place(
    module: nn.Module,
    weights: Mapping[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
    layout: Layout | None = None,
) -> None:
    """Gives a module built on the meta device exactly these weights, frozen.

    Each is packed or copied in turn, so none is held twice, and nothing stays mapped to a file that
    may change. `layout` is the published one that their blocks' names follow, if any.
    """
    packing = packs(device, dtype)
    groups = _group(weights, layout or {})
    shapes = {}
    for key, (first, *rest) in groups.items():
        size = (len(first) + sum(map(len, rest)), *first.shape[1:]) if rest else first.shape
        shapes[key] = torch.empty(size, device="meta")
    checkpoints.check_shapes(shapes, module.state_dict())
    for key, parts in groups.items():
        path, _, name = key.rpartition(".")
        owner = module.get_submodule(path)
        if packing and isinstance(owner, Linear) and name == "weight":
            owner.pack(dtype, _stack(parts))
            continue
        value = _stack(parts).detach().to(device, activation_dtype(dtype), copy=True)
        is_parameter = isinstance(getattr(owner, name), nn.Parameter)
        setattr(owner, name, nn.Parameter(value, False) if is_parameter else value)
    module.eval().requires_grad_(False)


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


class HeadNorm(nn.Module):
    """The weights of Chameleon's layer norm over one head: a gain and a bias for each head."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads, head_dim))
        self.bias = nn.Parameter(torch.zeros(heads, head_dim))


class Attention:
    """One pass over inputs like `x` [R,M,...]. What its layers share is made once, here."""

    def __init__(self, context: Context, rotary: Rotary, x: Tensor) -> None:
        self.context = context
        self.width = 2 * rotary.rates.shape[0]
        self.chains: dict[int, lk.Tree] = {}  # by length
        self.seen: Tensor | None = None  # [R,1,M,M]
        if context.tree is None:
            self.rotation = Rotation(rotary, context.shift)
        elif context.cache is None or context.root is None:
            raise ValueError("a context with a tree needs a cache and a root")
        else:
            depth = context.tree.to(context.root.device).depth
            self.rotation = Rotation(rotary, context.shift, context.root, depth)

    def __call__(self, qkv: Tensor, layer: int, kv_heads: int, norms: HeadNorms | None) -> Tensor:
        """[R,M,(H+2*Hkv)*D] to [R,M,H*D]."""
        rows, count, _ = qkv.shape
        start, _, cache, tree, root = self.context
        if cache is None:
            cache = qkv.new_empty((1, 2, rows, kv_heads, count, self.width))
            layer = 0
        q = self.rotation.rotate_and_store(qkv, cache, layer, norms)
        k, v = cache[layer].unbind()
        if tree is not None:
            assert root is not None
            out = lk.tree_attention(q, k, v, tree, root, start=start)
        elif (
            not (q.requires_grad or torch.compiler.is_compiling())
            and q.dtype == k.dtype
            and q.dtype in FLOATS
            and lk.nn.is_batch_invariant(q.device)
        ):
            out = self._as_chains(q, k, v)
        else:
            out = self._masked(q, k[:, :, :count], v[:, :, :count])
        return out.transpose(1, 2).flatten(2)

    def _as_chains(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Whole sequences through the steps' own kernel, whose bits do not follow the padding."""
        parts = []
        for index, queries in enumerate(q.split(lk.MAX_NODES, 2)):
            length = queries.shape[2]
            if length not in self.chains:
                self.chains[length] = lk.Tree.chain(length)
            chain = self.chains[length]
            first = index * lk.MAX_NODES
            parts.append(lk.tree_attention(queries, k, v, chain, first, start=self.context.start))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def _masked(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Whole sequences through PyTorch's attention, which has a gradient."""
        if self.seen is None:
            slots = torch.arange(q.shape[2], device=q.device)
            query = slots[:, None]
            start = self.context.start[:, None, None, None]
            self.seen = ((slots <= query) & (slots >= start)) | (slots == query)  # padding: itself
        group = q.shape[1] // k.shape[1]
        if group > 1:
            k = k.repeat_interleave(group, 1)
            v = v.repeat_interleave(group, 1)
        return F.scaled_dot_product_attention(q, k, v, self.seen)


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
        self.eps = eps
        self.kv_heads = kv_heads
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
        if self.attention_norm is None:
            x = y = x if change is None else x + change
        else:
            x, y = add_norm(x, change, self.attention_norm.weight, self.eps)
        x, y = add_norm(x, self._attend(y, attention, layer), self.ffn_norm.weight, self.eps)
        return x, self._feed_forward(y)

    def _attend(self, x: Tensor, attention: Attention, layer: int) -> Tensor:
        return self.out(attention(self.qkv(x), layer, self.kv_heads, self.head_norms()))

    def head_norms(self) -> HeadNorms | None:
        q = self.q_norm
        k = self.k_norm
        return None if q is None or k is None else HeadNorms(q.weight, q.bias, k.weight, k.bias)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(x)))


class SwinBlock(Block):
    """The largest Chameleons norm each part's output, and not its input."""

    def forward(
        self, x: Tensor, change: Tensor | None, attention: Attention, layer: int
    ) -> tuple[Tensor, Tensor]:
        assert self.attention_norm is not None
        x = x if change is None else x + change
        mixed = self._attend(x, attention, layer)
        x = x + add_norm(mixed, None, self.attention_norm.weight, self.eps)[1]
        return x, add_norm(self._feed_forward(x), None, self.ffn_norm.weight, self.eps)[1]
