"""What PyTorch itself offers in place of an operation. Each takes a case's inputs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import static_tree
from .public_cases import guidance


class Peer(NamedTuple):
    case: str
    name: str
    prepare: Callable[..., Callable[[], object]]  # does, off the clock, what one step does once


def visible(q: Tensor, k: Tensor, prefix: Tensor) -> Tensor:
    """bool [B,N,S]: the slots that each node of the attention case sees."""
    tree = static_tree(q.shape[2]).mask
    slots = k.shape[2]
    masks = [
        F.pad(F.pad(tree, (n, 0), value=True), (0, slots - n - len(tree))) for n in prefix.tolist()
    ]
    return torch.stack(masks).to(q.device)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, prefix: Tensor) -> Callable[[], object]:
    used = int(prefix.max()) + q.shape[2]
    bias = torch.where(visible(q, k, prefix)[:, None, :, :used], 0.0, -torch.inf).to(q.dtype)
    return lambda: F.scaled_dot_product_attention(q, k[:, :, :used], v[:, :, :used], bias)


def _cdist(codes: Tensor) -> Callable[[], object]:
    return lambda: torch.cdist(codes, codes).topk(min(1000, len(codes) // 2) + 1, largest=False)


def _multinomial(probs: Tensor, uniforms: Tensor) -> Callable[[], object]:
    # multinomial's own method, without the checks that keep it out of a graph
    return lambda: (probs / torch.empty_like(probs).exponential_()).topk(uniforms.shape[-1])


def _verifier(
    prepare: Callable[..., Callable[[], object]], *inputs: Tensor
) -> Callable[[], object]:
    logits, uncond, tokens, uniforms = inputs
    parents = static_tree(tokens.shape[1]).parents.tolist()
    settings = guidance(uncond)
    return prepare(logits=logits, tokens=tokens, parents=parents, uniforms=uniforms, **settings)


def verify_peer(name: str, prepare: Callable[..., Callable[[], object]]) -> Peer:
    """For one of `check`'s `verifiers`."""
    return Peer("verify_exact", name, functools.partial(_verifier, prepare))


PEERS = [
    Peer("tree_attention", "masked SDPA", _sdpa),
    Peer("proximity_table", "cdist and topk", _cdist),
    Peer("sample", "noise and topk", _multinomial),
]
