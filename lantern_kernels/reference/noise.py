"""Gumbel noise as a function of a seed, a position and a token.

Every step is one exactly rounded fp32 operation, the logarithms included, so all back ends get the
same bits. Each back end's file of this name takes the same steps in the same order.
"""

import torch
from torch import Tensor

from .uniforms import halves, threefry

_SQRT_HALF = 0.70710677
_LN_2 = 0.69314718

# The fused kernels rule most tokens out before any logarithm, by two upper bounds on the noise.
# One holds for every token. The other needs only h, the top 24 bits of the first word: the noise is
# below -log(h / 2^24), and the bits of the float h, over 2^23, are at most 127 + log2(h).
MOST_NOISE = 33.3
CEILING_AT_ZERO = 104.666  # (127 + 24) log 2, rounded up by far more than the noise's error
CEILING_SLOPE = -_LN_2 * 2.0**-23  # for each step of those bits


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """x in [2^-58, 32) as m * 2^e, with m in [sqrt(1/2), sqrt(2)). Gaudi cannot view its bits."""
    m = x * 2.0**-5
    e = torch.full_like(x, 5.0)
    for step in (32, 16, 8, 4, 2, 1):
        low = m < _SQRT_HALF * 2.0 ** (1 - step)
        m = torch.where(low, m * 2.0**step, m)
        e = torch.where(low, e - step, e)
    return m, e


def _minus_log(f: Tensor, e: Tensor) -> Tensor:
    """-log((1 + f) * 2^e), by the series of 2 atanh(s)."""
    s = f / (f + 2)
    square = s * s
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2
    return e * -_LN_2 - s * series


def from_bits(high: Tensor, low: Tensor) -> Tensor:
    """-log(-log(1 - v)) for the 48-bit v that two int32 words give: from -2.8 to 33.3."""
    v = ((high >> 8) & 0xFFFFFF).float() * 2.0**-24
    v = (v + (((low >> 8) & 0xFFFFFF) | 1).float() * 2.0**-48).clamp(max=1 - 2.0**-24)
    m, e = _split(1 - v)
    # The tokens that win have a small v, whose digits 1 - v has lost.
    m, e = _split(_minus_log(torch.where(e == 0, -v, m - 1), e))
    return _minus_log(m - 1, e)


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """fp32 [B,M,V] for `seeds` [B], `positions` [B,M] and `tokens` [V] or [B,M,V]."""
    key = threefry(
        *halves(seeds[:, None].expand_as(positions).flatten()), *halves(positions.flatten())
    )
    k0, k1 = (word.view(*positions.shape, 1) for word in key)
    tokens = tokens.int()
    return from_bits(*threefry(k0, k1, tokens, torch.ones_like(tokens)))  # `uniforms` has 0 there
