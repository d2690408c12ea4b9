"""What a drafter does between two passes of its network."""

import torch
from torch import Tensor


def likeliest(probs: Tensor, above: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    width = probs.shape[2]
    ids = torch.arange(width, dtype=torch.float32, device=probs.device)
    left = torch.where(probs > 0, probs, 0.0)
    tokens = []
    values = []
    for _ in range(k):  # topk would break ties in no set order
        values.append(left.amax(2, keepdim=True))
        tokens.append(torch.where(left == values[-1], ids, width).amin(2, keepdim=True).long())
        left = left.scatter(2, tokens[-1], 0.0)
    scores = torch.cat(values, 2).log() + (0 if above is None else above[..., None])
    possible = scores > -torch.inf
    return torch.where(possible, torch.cat(tokens, 2), -1), torch.where(
        possible, scores, -torch.inf
    )


def gather_inputs(
    table: Tensor, ids: Tensor, tokens: Tensor, picks: Tensor, states: Tensor, parents: Tensor
) -> Tensor:
    def within(index: Tensor, size: int) -> Tensor:
        return index.long().clamp(0, size - 1)

    batch, count = picks.shape
    width = states.shape[2]
    token = within(tokens.gather(1, within(picks, tokens.shape[1])), len(ids))
    states = states.unflatten(0, (batch, -1))  # [B,rows,K,width]
    shape = batch, states.shape[1], count, width
    before = states.gather(2, within(parents, states.shape[2])[:, None, :, None].expand(shape))
    embeds = table[within(ids[token], len(table))][:, None].expand(shape)
    return torch.cat([embeds, before], 3).flatten(0, 1)
