"""EAGLE's, LANTERN's and Medusa's verifiers: P paths of D tokens, the root first, padded with -1.

Those decoders read the result on the host at once and have no use for a status, so these
functions wait for the device and raise on a fault.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.rules import BoundedTV, Exact, Lantern, LanternPP, Rule, Table
from ..ops.verify import verify
from . import _filters

__all__ = ["evaluate_posterior", "evaluate_posterior_v1", "lantern_rule"]

_EXACT = Exact()
_CHAMELEON_TOKENS = 65_536
_CHAMELEON_CODES = 8192


class _Node(NamedTuple):
    token: int
    parent: int
    path: int  # the first that passes through it
    depth: int


def _merge(logits: Tensor, candidates: Tensor, elders: Any = None) -> list[_Node]:
    """The tree of the paths. Siblings keep the paths' order, or that of `elders[path][depth]`."""
    checks.tensor("logits", logits, checks.FLOATS, layout="[P,D,V]")
    checks.tensor("candidates", candidates, checks.INDICES, logits.shape[:2])
    if candidates.numel() == 0:
        raise ValueError("candidates must hold at least the root")
    paths = candidates.tolist()
    nodes = [_Node(0, -1, 0, 0)]
    tips = dict.fromkeys(range(len(paths)), 0)
    for depth in range(1, len(paths[0])):
        order = [path for path in tips if paths[path][depth] != -1]
        if elders is not None:
            order.sort(key=[len(row[depth]) for row in elders].__getitem__)
        level: dict[tuple[int, int], int] = {}
        for path in order:
            key = paths[path][depth], tips[path]
            if level.setdefault(key, len(nodes)) == len(nodes):
                nodes.append(_Node(*key, path, depth))
        tips = {path: level[paths[path][depth], tips[path]] for path in sorted(order)}
    checks.size("candidates", "distinct nodes", len(nodes), checks.MAX_NODES)
    return nodes


def _check_offset(rule: Rule, vocabulary: int) -> None:
    """Without its offset, a table would pool each draft with another token's neighbors."""
    if vocabulary != _CHAMELEON_TOKENS or not isinstance(rule, (Lantern, LanternPP, BoundedTV)):
        return
    if len(rule.neighbors) == _CHAMELEON_CODES and rule.offset == 0:
        raise ValueError(
            "the rule needs offset=4: a table of 8,192 codes among 65,536 tokens is Anole's or "
            "Lumina-mGPT's, whose first image token is 4"
        )


def _evaluate(
    logits: Tensor, nodes: list[_Node], processor: Any, rule: Rule, draft_probs: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    _check_offset(rule, logits.shape[2])
    tokens, parents, path, depth = torch.tensor(nodes, device=logits.device).T
    rows, settings = _filters.translate(processor, logits[path, depth])
    verdict = verify(
        rows[None], tokens[None], parents, rule=rule, draft_probs=draft_probs, **settings
    )
    (emitted,) = verdict.tolist()
    end = int(verdict.nodes[0, len(emitted) - 1])
    if processor is None:
        sample_p = logits[nodes[end].path, nodes[end].depth]
    else:
        sample_p = (torch.arange(logits.shape[2], device=logits.device) == emitted[-1]).float()
    return path[end], depth[end], sample_p


def evaluate_posterior(
    logits: Tensor,
    candidates: Tensor,
    logits_processor: Any,
    *,
    rule: Rule = _EXACT,
    retrieve_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """For chosen drafts: `logits` [P,D,V], `candidates` [P,D], and None as processor for greedy.

    Returns (best_candidate, accept_length, sample_p). `sample_p` [V] is the last node's logits
    when greedy, and otherwise one-hot on the fresh token, so that the caller's draw is right.

    Medusa pads `candidates` with token 0: pass its `retrieve_indices` [P,D], whose -1 marks that.
    """
    if retrieve_indices is not None:
        checks.tensor("candidates", candidates, checks.INDICES)
        checks.tensor("retrieve_indices", retrieve_indices, checks.INDICES, candidates.shape)
        candidates = candidates.masked_fill(retrieve_indices.to(candidates.device) < 0, -1)
    return _evaluate(logits, _merge(logits, candidates), logits_processor, rule, None)


def evaluate_posterior_v1(
    logits: Tensor,
    candidates: Tensor,
    logits_processor: Any,
    cart_candidates_prob: Tensor | None,
    op: Sequence[Tensor] | None,
    p_indices: Any,
    tree_candidates: Tensor | None,
    b_indices: Any,
    *,
    rule: Rule = _EXACT,
) -> tuple[Tensor, Tensor, Tensor]:
    """For a static tree of sampled drafts, with the arguments that EAGLE-1 and LANTERN++ pass.

    Token [j,i] was drawn from `op[i - 1][p_indices[j][i]]`, after the siblings `b_indices[j][i]`.
    `cart_candidates_prob` and `tree_candidates` only repeat what those say, and are not read.
    """
    if logits_processor is None:
        return evaluate_posterior(logits, candidates, None, rule=rule)
    if op is None:
        raise TypeError("op must hold the drafter's distributions when sampling")
    nodes = _merge(logits, candidates, b_indices)
    drafted = {node.parent: node for node in nodes[1:]}
    draft_probs = None
    if drafted:
        # A leaf's row is not read, so any child stands in for the one that it lacks.
        children = [drafted.get(index, nodes[1]) for index in range(len(nodes))]
        rows = [op[child.depth - 1][p_indices[child.path][child.depth]] for child in children]
        draft_probs = torch.stack(rows).to(logits.device)[None]
    return _evaluate(logits, nodes, logits_processor, rule, draft_probs)


def lantern_rule(
    nearest_latents: Table, lantern_k: int, lantern_delta: float, *, offset: int = 0
) -> Rule:
    """The rule that LANTERN's flags mean: a `lantern_delta` above 1 is LANTERN++'s ratio."""
    neighbors = nearest_latents[:, : checks.integer("lantern_k", lantern_k, 0)]
    return (LanternPP if lantern_delta > 1 else Lantern)(neighbors, lantern_delta, offset=offset)
