"""SGLang's tree verification. Nothing here waits for the device, so it can be captured."""

from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..ops.verify import verify
from ..tree import Tree
from ..verdict import Verdict

__all__ = ["verify_tree"]


def _parents(first_child: Tensor, next_sibling: Tensor) -> Tensor:
    """[B,N], with -1 for a node that nothing links to."""
    index = torch.arange(first_child.shape[1], device=first_child.device)

    def pointing_at(links: Tensor) -> Tensor:
        return torch.where(links[:, None] == index[:, None], index, -1).amax(2)

    elder = pointing_at(next_sibling)
    eldest, reach = torch.where(elder >= 0, elder, index), 1
    while reach < len(index):
        eldest, reach = eldest.gather(1, eldest), 2 * reach
    return pointing_at(first_child).gather(1, eldest)


def verify_tree(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    logits: Tensor,
    **options: Any,
) -> Verdict:
    """Replaces SGLang's softmax, filters and tree sampler, or its argmax and greedy verifier.

    The first seven arguments are theirs, spelling included, and the first three are written.

    Args:
        predicts: flat. At each accepted node's `retrive_index` it gets the token that follows.
        accept_index: [B,S]: those nodes' `retrive_index`, then -1. Paths have at most S nodes.
        accept_token_num: [B]: accepted drafts, or -1 where the returned status is bad.
        candidates, retrive_index, retrive_next_token, retrive_next_sibling: [B,N].
        logits: [B*N,V] or [B,N,V], before the temperature.
        options: for `verify`, such as `temperature`, `top_k`, `top_p` and `rule`.
    """
    checks.tensor("candidates", candidates, checks.INDICES, layout="[B,N]")
    shape, device = candidates.shape, candidates.device
    checks.tensor("retrive_index", retrive_index, checks.INDICES, shape, device)
    checks.tensor("retrive_next_token", retrive_next_token, checks.INDICES, shape, device)
    checks.tensor("retrive_next_sibling", retrive_next_sibling, checks.INDICES, shape, device)
    checks.tensor("predicts", predicts, checks.INDICES, None, device, layout="[T]")
    checks.tensor("accept_index", accept_index, checks.INDICES, None, device, layout="[B,S]")
    steps = accept_index.shape[1]
    checks.tensor("accept_index", accept_index, checks.INDICES, (shape[0], max(steps, 1)))
    checks.tensor("accept_token_num", accept_token_num, checks.INDICES, shape[:1], device)
    checks.tensor("logits", logits, checks.FLOATS)
    if logits.ndim == 2 and len(logits) == candidates.numel():
        logits = logits.unflatten(0, shape)

    parents = _parents(retrive_next_token, retrive_next_sibling)
    tokens = torch.where(parents >= 0, candidates, -1)
    verdict = verify(logits, tokens, Tree(parents, max_depth=steps - 1), **options)

    nodes, size = verdict.nodes, len(predicts)
    places = torch.where(nodes >= 0, retrive_index.gather(1, nodes.clamp(min=0)), -1).long()
    accept_index.copy_(torch.nn.functional.pad(places, (0, steps), value=-1)[:, :steps])
    accept_token_num.copy_(verdict.length - 1)
    places = torch.where((places >= 0) & (places < size), places, size).flatten()
    spare = torch.nn.functional.pad(predicts, (0, 1))  # the padding is written to a spare entry
    predicts.copy_(spare.scatter(0, places, verdict.tokens.flatten().to(predicts.dtype))[:size])
    return verdict
