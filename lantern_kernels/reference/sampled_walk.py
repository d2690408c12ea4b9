"""The walk when sampling: one node a request at each level. Scalars of a request are [B,1,1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import rules
from .aggregate import Relaxation, pick, pool
from .distribution import softmax
from .drafts import Rows, Trees, Walk, rows_of
from .sample import draw


def _share(mass: Tensor, proposal: Tensor | float) -> Tensor:
    return torch.where(mass > 0, mass / proposal, 0.0).clamp(max=1)


def _try_children(
    masked: Tensor | None,
    r: Tensor,
    q: Tensor | None,
    waiting: Tensor,
    trees: Trees,
    uniforms: Tensor,
    rule: Relaxation | None,
    rounds: int,
    early: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tests the `waiting` [B,1,N] children in order, against `r` [B,1,V].

    Returns the accepted child or 0, whether it needed pooled mass, the residual, and what
    BoundedTV spent. That rule goes on past the accepted child, so its sum covers every sibling.
    """
    width = r.shape[-1]
    rank = waiting.int().cumsum(-1) * waiting
    chosen = torch.zeros_like(rank[..., :1])
    relaxed = chosen != 0
    spent = torch.zeros_like(r[..., :1])
    reach = spent + 1
    bounded = rule is not None and rule.kind == rules.BOUNDED_TV
    for turn in range(1, rounds + 1):
        present, child = (rank == turn).float().max(-1, keepdim=True)
        testing = present > 0 if bounded else (present > 0) & (chosen == 0)
        if early and not testing.any():
            break
        x = trees.column[:, None].gather(-1, child)
        u = uniforms[:, None].gather(-1, child)
        own = r.gather(-1, x)
        proposal: Tensor | float = 1.0
        if q is not None:
            testing = testing & (q.gather(-1, x) > 0)
            d = q / q.sum(-1, keepdim=True)
            proposal = d.gather(-1, x)
            q = q.scatter(-1, x, 0.0)
        accept = exact = _share(own, proposal)
        left = r
        if rule is not None and masked is not None:
            budget = rule.budget(own)
            if bounded:
                budget = proposal * (budget - spent).clamp(min=0) / reach.clamp(min=1e-30)
            columns, listed = rule.lookup(x, width)  # [B,1,1,k]
            allowed = listed & ~masked.gather(-1, x)
            mass, members = pool(pick(r, columns[:, 0])[:, None], budget, allowed)
            accept = _share(own + mass, proposal)
            spent = torch.where(testing, spent + reach * (accept - exact), spent)
            reach = torch.where(testing, reach * (1 - accept), reach)
            if q is None or not bounded:
                gone = torch.where(members, columns, width)[:, 0]
                left = F.pad(r, (0, 1)).scatter(-1, gone, 0.0)[..., :width]
        passed = testing & (u < accept) & (chosen == 0)
        chosen = torch.where(passed, child, chosen)
        relaxed = relaxed | (passed & (u >= exact))
        left = left.scatter(-1, x, 0.0) if q is None else (left - d).clamp(min=0)
        total = left.sum(-1, keepdim=True)
        r = torch.where(testing & (total > 0), left / total, r)
    return chosen[:, 0], relaxed[:, 0], r, spent[:, 0]


def walk(
    rows: Rows,
    trees: Trees,
    uniforms: Tensor,
    rule: Relaxation | None,
    walking: Tensor,
    max_depth: int,
    max_children: int,
    early: bool,
) -> Walk:
    """`walking` is bool [B,1]. With `early`, loops end as soon as no request needs them."""
    nodes = trees.column.shape[1]
    node = relaxed = torch.zeros_like(trees.column[:, :1])
    sound = node == 0
    final = torch.zeros_like(rows.logits[:, :1], dtype=torch.float32)
    spent = torch.zeros_like(uniforms)
    depths = torch.arange(nodes, device=node.device)
    for level in range(min(max_depth, nodes - 1) + 1):
        if early and not walking.any():
            break
        z, fine = rows.guided(node)
        waiting = rows_of(trees.children, node)
        q = None
        if rows.draft_probs is not None:
            q = rows_of(rows.draft_probs, node).float()
            fine = fine & (((q >= 0) & (q < torch.inf)).all(-1) | ~waiting.any(-1))
        sound = sound & (fine | ~walking)
        walking = walking & fine
        rounds = min(max_children, nodes - 1 - level) if level < max_depth else 0
        p = softmax(z, rows.filters)
        waiting = waiting & walking[..., None]
        masked = None if rule is None else rows.masked(node, z)
        child, pooled, r, used = _try_children(
            masked, p, q, waiting, trees, uniforms, rule, rounds, early
        )
        final = torch.where(walking[..., None], r, final)
        spent = torch.where(depths == level, used, spent)
        walking = child > 0
        node = torch.where(walking, child, node)
        relaxed = relaxed + pooled
    return Walk(node, draw(final[:, 0], uniforms[:, :1]), relaxed, sound, spent)
