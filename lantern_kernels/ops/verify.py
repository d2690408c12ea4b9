"""Verification of a batch of draft trees."""

from typing import Any

import torch
from torch import Tensor

from ..core import checks, rules
from ..core.arguments import Drafts, Pooling, Target
from ..core.verdict import Verdict, packed_size
from ..dispatch import library
from ..reference import verify as reference
from . import settings
from .tree import Tree

_EXACT = rules.Exact()


def _fake(target: Target, drafts: Drafts, pooling: Pooling) -> list[Tensor]:
    shape = drafts.tokens.shape
    packed = target.logits.new_empty(packed_size(*shape), dtype=torch.int64)
    if pooling.kind != rules.BOUNDED_TV:
        return [packed]
    return [packed, packed.new_empty(shape, dtype=torch.float32)]


_call = library.define(reference.verify, _fake)


def read_tree(
    tokens: Tensor, parents: Tensor | Tree | None, batch: int, nodes: int, device: torch.device
) -> tuple[Tensor | None, int, int]:
    """Checks both. Returns `parents`, `max_depth` and `max_children` as `Drafts` holds them."""
    checks.tensor("tokens", tokens, checks.INDICES, (batch, nodes), device)
    if parents is None:
        return None, nodes - 1, min(1, nodes - 1)
    max_depth = max_children = nodes
    if isinstance(parents, Tree):
        tree = parents._serve("parents", batch, device)
        parents = tree.parents
        if tree.max_depth is not None:
            max_depth = min(tree.max_depth, nodes - 1)
        if tree.max_children is not None:
            max_children = min(tree.max_children, nodes - 1)
    shared = isinstance(parents, Tensor) and parents.ndim == 1
    checks.tensor(
        "parents", parents, checks.INDICES, (nodes,) if shared else (batch, nodes), device
    )
    return parents, max_depth, max_children


def verify(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor | Tree | None = None,
    *,
    rule: rules.Rule = _EXACT,
    draft_probs: Tensor | None = None,
    uncond_logits: Tensor | None = None,
    cfg_scale: float | Tensor = 1.0,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    token_range: tuple[int, int] | None = None,
    uniforms: Tensor | None = None,
    generator: torch.Generator | None = None,
    backend: str = "auto",
) -> Verdict:
    """Accepts a path through each request's tree of drafts, and draws one fresh token after it.

    Args:
        logits: [B,N,V]. Row n scores the token that follows node n. Mask a token with -inf, the
            dtype's lowest value, or anything more than 1,000 below the row's maximum.
        tokens: [B,N]. Node 0 is the committed root and is not read. -1 pads a node and its
            descendants.
        parents: [N], [B,N] or a `Tree`: -1, then lower indices. None is a chain.
        rule: `Exact`, `Lantern`, `LanternPP` or `BoundedTV`.
        draft_probs: [B,N,V]. Row n is what n's children were sampled from, without replacement,
            and their index order must be their draw order. None if they were chosen, as by top-k.
        uncond_logits: [B,N,V], for classifier-free guidance.
        cfg_scale, temperature, top_k, top_p: a number or [B]. Temperature 0 is greedy.
        token_range: (lo, hi). Only these columns are read. Ids stay the model's own.
        uniforms: fp32 [B,N] in [0,1). Entry n tests node n, and entry 0 draws the fresh token.
            Drawn from `generator` when absent.
        backend: "auto", "cuda", "triton", "cpu" or "reference".

    Faults in the tensors' contents do not raise: see `Verdict.status`.
    """
    checks.tensor("logits", logits, checks.FLOATS, layout="[B,N,V]")
    shape = logits.shape
    device = logits.device
    batch, nodes, _ = shape
    checks.size("logits", "nodes", nodes, checks.MAX_NODES)
    target = settings.target(
        logits, uncond_logits, cfg_scale, temperature, top_k, top_p, token_range
    )
    if draft_probs is not None:
        checks.tensor("draft_probs", draft_probs, checks.FLOATS, shape, device)
    links, max_depth, max_children = read_tree(tokens, parents, batch, nodes, device)
    rules.check(rule)
    pooling = rule._pooling(batch, device)

    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        if uniforms is None and generator.device.type != device.type:
            raise ValueError(f"generator is on {generator.device}, but logits is on {device}")
    if uniforms is not None:
        checks.tensor("uniforms", uniforms, (torch.float32,), (batch, nodes), device)
    elif isinstance(temperature, Tensor) or temperature != 0:
        source: dict[str, Any] = {} if generator is None else {"generator": generator}
        uniforms = torch.rand(batch, nodes, dtype=torch.float32, device=device, **source)

    drafts = Drafts(tokens, links, draft_probs, uniforms, max_depth, max_children)
    return Verdict(batch, nodes, *_call(target, drafts, pooling, backend))
