"""Verification under a user's own rule, in plain PyTorch. It reads the host, so it runs eagerly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lantern_kernels as lk

from .drafter import Draft

# (p [n,V], q [n,V], token [n]) to (the chance to accept [n], weights [n,V] after a rejection).
OwnRule = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _ask(rule: OwnRule, p: Tensor, q: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    answer = rule(p.clone(), q.clone(), token.clone())
    shapes = [getattr(x, "shape", None) for x in answer] if isinstance(answer, tuple) else None
    if shapes != [token.shape, p.shape]:
        raise ValueError("rule must return two tensors: a chance [n] and weights [n,V]")
    chance, weights = answer[0].float(), answer[1].float()
    if not ((chance >= 0).all() and ((weights >= 0) & weights.isfinite()).all()):
        raise ValueError("rule returned NaN, a negative number or an infinite weight")
    return chance, weights


def _row(target: dict[str, Any], places: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """p [n,V] at one node of each of `places`, and which tokens are not masked there."""
    row: dict[str, Any] = {
        name: None if x is None else x[places, nodes] if "logits" in name else x[places]
        for name, x in target.items()
    }
    p, logits = lk.distribution(**row), [x for name, x in row.items() if "logits" in name]
    allowed = torch.stack([x > torch.finfo(x.dtype).min for x in logits if x is not None]).all(0)
    certain = F.one_hot(p.argmax(1), p.shape[1]) + 0 * p  # a bad row stays NaN
    return torch.where(row["temperature"][:, None] == 0, certain, p), allowed


def _try_children(
    rule: OwnRule, p: Tensor, allowed: Tensor, q: Tensor | None, drafts: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """`drafts` [n,N] is -1 but at the children. `p` and `q` [n,V] are changed.

    Returns the accepted child or 0, and whether the exact rule would have rejected it.
    """
    chosen = torch.zeros_like(drafts[:, 0])
    relaxed = torch.zeros_like(chosen)
    for child in (drafts >= 0).any(0).nonzero()[:, 0].tolist():
        token = drafts[:, child]
        testing = (token >= 0) & (chosen == 0)
        if q is not None:
            testing &= q.gather(1, token.clamp(min=0)[:, None])[:, 0] > 0
        which = testing.nonzero()[:, 0]
        if not len(which):
            continue
        x, u, mine = token[which], uniforms[which, child], p[which]
        d = F.one_hot(x, p.shape[1]).float() if q is None else F.normalize(q[which], 1, 1, 0)
        chance, weights = _ask(rule, mine, d, x)
        passed = (u < chance) & allowed[which, x]
        chosen[which] = passed * child
        relaxed[which] = (passed & (u * d.gather(1, x[:, None])[:, 0] >= p[which, x])).long()
        weights = weights * allowed[which]
        total = weights.sum(1, keepdim=True)
        p[which] = torch.where(total > 0, weights / total, mine)
        drafts = drafts.masked_fill(drafts == token[:, None], -1)  # repeated siblings are skipped
        if q is not None:
            q[which, x] = 0
    return chosen, relaxed


def verify(rule: OwnRule, target: dict[str, Any], draft: Draft, uniforms: Tensor) -> lk.Verdict:
    """The walk of `lk.verify`, with `rule` in place of its test and its residual."""
    # The exact verdict names a bad tree or token. The rest of it is overwritten.
    verdict = lk.verify(**target, tokens=draft.tokens, parents=draft.tree, uniforms=uniforms)
    verdict.status.masked_fill_(verdict.status == lk.Status.BAD_LOGITS, 0)
    verdict.tokens.fill_(-1), verdict.nodes.fill_(-1), verdict.length.zero_()
    parents = draft.tree.parents.to(uniforms.device).expand_as(draft.tokens)
    places = (verdict.status == 0).nonzero()[:, 0]
    nodes, depth = torch.zeros_like(places), 0
    while len(places):
        p, allowed = _row(target, places, nodes)
        drafts = draft.tokens[places].long().masked_fill(parents[places] != nodes[:, None], -1)
        q = None if draft.probs is None else draft.probs[places, nodes].float()
        bad = p.isnan().any(1)
        if q is not None:
            bad |= ~((q >= 0) & q.isfinite()).all(1) & (drafts >= 0).any(1)
        drafts = drafts.masked_fill(bad[:, None], -1)
        child, relaxed = _try_children(rule, p, allowed, q, drafts, uniforms[places])
        fresh = lk.sample(p, uniforms[places, :1])[:, 0]
        verdict.tokens[places, depth] = torch.where(child > 0, draft.tokens[places, child], fresh)
        verdict.nodes[places, depth] = nodes
        verdict.length[places] = (depth + 1) * ~bad
        verdict.relaxed[places] += relaxed
        verdict.status[places] = bad * int(lk.Status.BAD_LOGITS)
        places, nodes, depth = places[child > 0], child[child > 0], depth + 1
    return verdict
