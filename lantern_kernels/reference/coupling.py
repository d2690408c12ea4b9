"""Jacobi decoding's coupling."""

import torch
from torch import Tensor

from .sample import draw


def couple(
    p: Tensor,
    q: Tensor,
    guess: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
    shift: Tensor | None,
    fill: Tensor | None,
) -> tuple[Tensor, Tensor]:
    _, nodes, width = p.shape
    x = guess.long().clamp(0, width - 1)[..., None]
    ids = torch.arange(width, device=p.device)
    proposed = q.gather(2, x)
    left = (p - q).clamp(min=0)
    left = torch.where((proposed > 0) & (left.sum(2, keepdim=True) > 0), left, p)
    kept = (proposed > 0) & (uniforms[..., 1:] * proposed < p.gather(2, x))
    token = torch.where(kept, x, draw(left, uniforms[..., :1]))
    best = torch.where(p == p.amax(2, keepdim=True), ids.float(), width).amin(2, keepdim=True)
    token = torch.where(temperature[:, None, None] == 0, best.long(), token)
    sound = p.sum(2, keepdim=True) > 0
    token = torch.where(sound, token.clamp(0, width - 1), 0)

    source = torch.arange(nodes, device=p.device).expand_as(guess)[..., None]
    if shift is not None:
        source = source + shift.clamp(0, nodes)[:, None, None]
    new = source >= nodes
    source = source.clamp(max=nodes - 1)
    token = token.gather(1, source)
    certain = new | ~sound.gather(1, source)
    if fill is not None:
        token = torch.where(new, fill.long().clamp(0, width - 1)[..., None], token)
    probs = torch.where(certain, (ids == token).float(), p.gather(1, source.expand_as(p)))
    return token[..., 0].contiguous(), probs.contiguous()
