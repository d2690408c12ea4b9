"""Verification under a user's own rule, in plain PyTorch. It reads the host, so it runs eagerly."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lantern_kernels as lk

from ..errors import BadValue
from .drafter import Draft

# (p [n,V], q [n,V], token [n]) to (the chance to accept [n], weights [n,V] after a rejection).
# One with a parameter named `depth` also gets the drafts' depth in the tree, from 1.
OwnRule = Callable[..., tuple[Tensor, Tensor]]

_MASKED = 1000  # a guided logit that is further than this below its row's maximum


def _takes_depth(rule: OwnRule) -> bool:
    try:
        return "depth" in inspect.signature(getattr(rule, "forward", rule)).parameters
    except ValueError:  # a compiled function has no signature
        return False


def _ask(rule: OwnRule, p: Tensor, q: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    answer = rule(p.clone(), q.clone(), token.clone())
    shapes = [getattr(x, "shape", None) for x in answer] if isinstance(answer, tuple) else None
    if shapes != [token.shape, p.shape]:
        raise BadValue("rule must return two tensors: a chance [n] and weights [n,V]")
    chance = answer[0].float()
    weights = answer[1].float()
    if not ((chance >= 0).all() and ((weights >= 0) & weights.isfinite()).all()):
        raise BadValue("rule returned NaN, a negative number or an infinite weight")
    return chance, weights


def _unmasked(cond: Tensor, uncond: Tensor | None, cfg_scale: Tensor) -> Tensor:
    """[n,V] from logits [n,V], as `lk.verify` defines a mask."""
    allowed = cond > torch.finfo(cond.dtype).min
    z = cond.float()
    if uncond is not None:
        allowed &= uncond > torch.finfo(uncond.dtype).min
        z = uncond.float() + cfg_scale[:, None] * (z - uncond.float())
    z = z.masked_fill(~allowed, -torch.inf)
    return allowed & (z.amax(1, keepdim=True) - z <= _MASKED)


def _target_at(target: dict[str, Any], requests: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """p [n,V] at one node of each of `requests`, and which tokens are not masked there."""
    row: dict[str, Any] = {
        name: None if x is None else x[requests, nodes] if "logits" in name else x[requests]
        for name, x in target.items()
    }
    p = lk.distribution(**row)
    greedy = F.one_hot(p.argmax(1), p.shape[1]) + 0 * p  # a bad row stays NaN
    p = torch.where(row["temperature"][:, None] == 0, greedy, p)
    return p, _unmasked(row["logits"], row["uncond_logits"], row["cfg_scale"])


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
        x = token[which]
        u = uniforms[which, child]
        residual = p[which]
        d = F.one_hot(x, p.shape[1]).float() if q is None else F.normalize(q[which], 1, 1, 0)
        chance, weights = _ask(rule, residual, d, x)
        passed = (u < chance) & allowed[which, x]
        chosen[which] = passed * child
        relaxed[which] = (passed & (u * d.gather(1, x[:, None])[:, 0] >= p[which, x])).long()
        weights = weights * allowed[which]
        total = weights.sum(1, keepdim=True)
        p[which] = torch.where(total > 0, weights / total, residual)
        drafts = drafts.masked_fill(drafts == token[:, None], -1)  # repeated siblings are skipped
        if q is not None:
            q[which, x] = 0
    return chosen, relaxed


def verify(rule: OwnRule, target: dict[str, Any], draft: Draft, uniforms: Tensor) -> lk.Verdict:
    """The walk of `lk.verify`, with `rule` in place of its test and its residual."""
    # The exact verdict names a bad tree or token. The rest of it is overwritten.
    verdict = lk.verify(**target, tokens=draft.tokens, parents=draft.tree, uniforms=uniforms)
    verdict.status.masked_fill_(verdict.status == lk.Status.BAD_LOGITS, 0)
    verdict.tokens.fill_(-1)
    verdict.nodes.fill_(-1)
    verdict.length.zero_()
    parents = draft.tree.parents.to(uniforms.device).expand_as(draft.tokens)
    requests = (verdict.status == 0).nonzero()[:, 0]  # those that are still walking
    nodes = torch.zeros_like(requests)
    takes_depth = _takes_depth(rule)
    depth = 0
    while len(requests):
        p, allowed = _target_at(target, requests, nodes)
        drafts = draft.tokens[requests].long().masked_fill(parents[requests] != nodes[:, None], -1)
        q = None if draft.probs is None else draft.probs[requests, nodes].float()
        bad = p.isnan().any(1)
        if q is not None:
            bad |= ~((q >= 0) & q.isfinite()).all(1) & (drafts >= 0).any(1)
        drafts = drafts.masked_fill(bad[:, None], -1)
        judge = functools.partial(rule, depth=depth + 1) if takes_depth else rule
        child, relaxed = _try_children(judge, p, allowed, q, drafts, uniforms[requests])
        accepted = child > 0
        bonus = lk.sample(p, uniforms[requests, :1])[:, 0]
        verdict.tokens[requests, depth] = torch.where(
            accepted, draft.tokens[requests, child], bonus
        )
        verdict.nodes[requests, depth] = nodes
        verdict.length[requests] = (depth + 1) * ~bad
        verdict.relaxed[requests] += relaxed
        verdict.status[requests] = bad * int(lk.Status.BAD_LOGITS)
        requests = requests[accepted]
        nodes = child[accepted]
        depth += 1
    return verdict
