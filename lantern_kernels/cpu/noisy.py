"""Launches csrc/cpu/noisy.cpp."""

from torch import Tensor

from ..core.arguments import Drafts, Target
from ..core.outputs import empty_top, empty_verdict
from .extension import native


def noisy_top_k(target: Target, seeds: Tensor, positions: Tensor, k: int) -> list[Tensor]:
    top = empty_top(target, k)
    native.noisy_top_k(
        target, seeds=seeds, positions=positions, top_tokens=top[0], top_scores=top[1]
    )
    return top


def verify_with_noise(
    target: Target, drafts: Drafts, seeds: Tensor, position: Tensor, keep: int
) -> list[Tensor]:
    results = empty_verdict(target, keep)
    tokens, scores = results[1:] or (None, None)
    native.verify_with_noise(
        target,
        drafts,
        seeds=seeds,
        position=position,
        out=results[0],
        top_tokens=tokens,
        top_scores=scores,
    )
    return results
