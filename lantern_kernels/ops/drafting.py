"""What a tree draft does between two passes of its draft model."""

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import drafting as reference
from .slots import each_request


def _fake_likeliest(probs: Tensor, above: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    shape = (*probs.shape[:2], k)
    return probs.new_empty(shape, dtype=torch.int64), probs.new_empty(shape)


def _fake_inputs(
    table: Tensor, ids: Tensor, tokens: Tensor, picks: Tensor, states: Tensor, parents: Tensor
) -> Tensor:
    return states.new_empty((states.shape[0], picks.shape[1], 2 * states.shape[2]))


_likeliest = library.define(reference.likeliest, _fake_likeliest)
_gather_inputs = library.define(reference.gather_inputs, _fake_inputs)


def likeliest(
    probs: Tensor, above: Tensor | None, k: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The k likeliest tokens of each row of `probs` [B,M,V], the lower id first on a tie.

    Also their log-probabilities plus `above` [B,M], the score of the path so far. Each is [B,M,k],
    with -1 and -inf for a token that is impossible, or whose path is.
    """
    checks.tensor("probs", probs, (torch.float32,), layout="[B,M,V]")
    checks.size("probs", "columns", probs.shape[2], checks.MAX_VOCABULARY)
    if above is not None:
        checks.tensor("above", above, (torch.float32,), probs.shape[:2], probs.device)
    return _likeliest(probs, above, checks.integer("k", k, 1, checks.MAX_NODES), backend)


def gather_inputs(
    table: Tensor,
    ids: Tensor,
    tokens: Tensor,
    picks: Tensor,
    states: Tensor,
    parents: Tensor,
    *,
    backend: str = "auto",
) -> Tensor:
    """An EAGLE draft model's inputs, [R,M,2*width]: a token's embedding, then its parent's state.

    The embeddings are `table[ids[tokens[b, picks[b]]]]`, and the states `states[r, parents[b]]`,
    where row r belongs to request b = r // (R / B). `picks` and `parents` are [M] or [B,M]. An
    index out of range, such as -1, is clamped.
    """
    checks.tensor("states", states, checks.FLOATS, layout="[R,K,width]")
    device = states.device
    checks.tensor("table", table, (states.dtype,), layout="[T,width]")
    checks.tensor("table", table, (states.dtype,), (table.shape[0], states.shape[2]), device)
    checks.tensor("ids", ids, checks.INDICES, device=device, layout="[V]")
    checks.tensor("tokens", tokens, checks.INDICES, device=device, layout="[B,C]")
    batch = tokens.shape[0]
    if not all(x.numel() for x in (table, ids, tokens, states)) or states.shape[0] % batch:
        raise ValueError(f"states {list(states.shape)} do not fit tokens {list(tokens.shape)}")
    picks = each_request("picks", picks, batch, None, device)
    parents = each_request("parents", parents, batch, picks.shape[1], device)
    return _gather_inputs(table, ids, tokens, picks, states, parents, backend)
