"""A decoding step's index arithmetic."""

import torch
from torch import Tensor

from ..core.arguments import Progress
from ..core.verdict import Verdict


def place_nodes(
    tokens: Tensor,
    depth: Tensor,
    last: Tensor,
    count: Tensor,
    rows: int,
    length: int,
    vocabulary: int,
) -> tuple[Tensor, Tensor, Tensor]:
    def each_row(x: Tensor) -> Tensor:
        return torch.cat([x] * rows, 1).view(-1, x.shape[1])

    tokens = torch.cat([last, tokens[:, 1:].long()], 1)
    positions = count[:, None] + depth
    inputs = tokens.clamp(0, vocabulary - 1)
    return torch.where(positions <= length, tokens, -1), each_row(inputs), each_row(positions)


def commit(progress: Progress, packed: Tensor, nodes: int) -> None:
    batch, length = progress.tokens.shape
    count = progress.count
    verdict = Verdict(batch, nodes, packed)
    active = (count >= 0) & (count < length)
    taken = torch.minimum(verdict.length.clamp(0, nodes), length - count) * active
    entry = torch.arange(length, device=count.device) - count[:, None]
    new = (entry >= 0) & (entry < taken[:, None])
    entry = entry.clamp(0, nodes - 1)
    for kept, emitted in ((progress.tokens, verdict.tokens), (progress.path, verdict.nodes)):
        kept.copy_(torch.where(new, emitted.gather(1, entry), kept))
    newest = verdict.tokens.gather(1, (taken[:, None] - 1).clamp(min=0))
    progress.last.copy_(torch.where(taken[:, None] > 0, newest, progress.last))
    progress.steps.add_(active)
    progress.relaxed.add_(verdict.relaxed * active)
    progress.status.copy_(torch.where(active, verdict.status, progress.status))
    advance = torch.where(active & (verdict.status != 0), length - count, taken)
    progress.root.add_(advance[:, None])
    count.add_(advance)
