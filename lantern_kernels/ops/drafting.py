"""What a drafter does between two passes of its network. Private."""

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import drafting as reference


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
    probs: Tensor, above: Tensor | None, k: int, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The k likeliest tokens of each row of `probs` [B,M,V], the lower id first on a tie.

    Also their log-probabilities plus `above` [B,M], the score of the path so far. Each is [B,M,k],
    with -1 and -inf for a token that is impossible, or whose path is.
    """
    checks.tensor("probs", probs, (torch.float32,), layout="[B,M,V]")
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
    backend: str = "auto",
) -> Tensor:
    """An EAGLE network's inputs, [R,M,2*width]: a token's embedding, then its parent's state.

    The embeddings are `table[ids[tokens[b, picks[b]]]]`, and the states `states[r, parents[b]]`,
    where row r belongs to request b = r // (R / B). `picks` and `parents` are [M] or [B,M]. An
    index out of range, such as -1, is clamped.
    """
    batch, count, device = tokens.shape[0], picks.shape[-1], states.device
    checks.tensor("table", table, (states.dtype,), (table.shape[0], states.shape[2]), device)
    if states.shape[0] % batch or not (tokens.numel() and states.numel() and len(ids)):
        raise ValueError(f"states {list(states.shape)} do not fit tokens {list(tokens.shape)}")
    picks, parents = picks.expand(batch, count), parents.expand(batch, count)
    return _gather_inputs(table, ids, tokens, picks, states, parents, backend)
