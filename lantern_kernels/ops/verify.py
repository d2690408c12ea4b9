"""Verification of a batch of draft trees."""

from typing import Any

import torch
from torch import Tensor

from .. import checks, rules
from ..reference import verify as reference
from ..tree import Tree
from ..verdict import Verdict, packed_size
from . import library, settings

_EXACT = rules.Exact()


def _fake(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(packed_size(*logits.shape[:2]), dtype=torch.int64)


# `tensors` and `numbers` hold cfg_scale, temperature, top_k, top_p and the rule's budget.
_call = library.define(
    "verify(Tensor logits, Tensor? uncond, Tensor tokens, Tensor? parents, Tensor? uniforms, "
    "Tensor? draft_probs, Tensor? neighbors, Tensor?[] tensors, float[] numbers, int rule, "
    "SymInt offset, SymInt lo, SymInt hi, SymInt max_depth, SymInt max_children, str backend"
    ") -> Tensor",
    reference.verify,
    _fake,
    ("cuda", "triton"),
)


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
        logits: [B,N,V]. Row n scores the token that follows node n. Mask a token with -inf or the
            dtype's lowest value; a stand-in such as -1e4 is not a mask.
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
        backend: "auto", "cuda", "triton" or "reference".

    Faults in the tensors' contents do not raise: see `Verdict.status`.
    """
    checks.tensor("logits", logits, checks.FLOATS, layout="[B,N,V]")
    shape, device = logits.shape, logits.device
    batch, nodes, vocabulary = shape
    checks.size("logits", "nodes", nodes, checks.MAX_NODES)
    lo, hi = settings.columns(vocabulary, token_range)
    checks.tensor("tokens", tokens, checks.INDICES, (batch, nodes), device)
    if uncond_logits is not None:
        checks.tensor("uncond_logits", uncond_logits, checks.FLOATS, shape, device)
    if draft_probs is not None:
        checks.tensor("draft_probs", draft_probs, checks.FLOATS, shape, device)

    max_depth = max_children = nodes  # no tree reaches these, so they mean "not known"
    if parents is None:
        max_depth, max_children = nodes - 1, min(1, nodes - 1)
    else:
        if isinstance(parents, Tree):
            tree = parents._serve("parents", batch, device)
            parents = tree.parents
            if tree.max_depth is not None:
                max_depth = min(tree.max_depth, nodes - 1)
            if tree.max_children is not None:
                max_children = min(tree.max_children, nodes - 1)
        shared = isinstance(parents, Tensor) and parents.ndim == 1
        size = (nodes,) if shared else (batch, nodes)
        checks.tensor("parents", parents, checks.INDICES, size, device)

    guided = uncond_logits is not None
    tensors, numbers = settings.split(batch, device, guided, cfg_scale, temperature, top_k, top_p)
    rules.check(rule)
    neighbors, budgets, budget, offset = rule._arguments(batch, device)
    tensors.append(budgets)
    numbers.append(budget)

    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        if uniforms is None and generator.device.type != device.type:
            raise ValueError(f"generator is on {generator.device}, but logits is on {device}")
    if uniforms is not None:
        checks.tensor("uniforms", uniforms, (torch.float32,), (batch, nodes), device)
    elif numbers[1] != 0:
        source: dict[str, Any] = {} if generator is None else {"generator": generator}
        uniforms = torch.rand(batch, nodes, dtype=torch.float32, device=device, **source)

    packed = _call(
        logits, uncond_logits, tokens, parents, uniforms, draft_probs, neighbors, tensors, numbers,
        rule._kind, offset, lo, hi, max_depth, max_children, backend,
    )  # fmt: skip
    return Verdict(packed, batch, nodes)
