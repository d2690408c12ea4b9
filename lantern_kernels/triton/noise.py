"""Gumbel noise, by the steps of reference/noise.py. Its bits need `enable_fp_fusion=False`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..reference import noise
from .uniforms import halves, threefry

_CEILING_AT_ZERO = constexpr(noise.CEILING_AT_ZERO)
_CEILING_SLOPE = constexpr(noise.CEILING_SLOPE)


@triton.jit
def noise_key(seed_at: tensor, position: tensor) -> tuple:
    """For the seed at an address and an int64 position."""
    low, high = halves(seed_at)
    return threefry(low, high, position.to(tl.uint32), (position >> 32).to(tl.uint32))


@triton.jit
def _split(x: tensor) -> tuple:
    """x as (1 + fraction) * 2^power, with 1 + fraction in [sqrt(1/2), sqrt(2))."""
    bits = x.to(tl.int32, bitcast=True)
    power = (bits - 0x3F3504F3) >> 23
    return (bits - (power << 23)).to(tl.float32, bitcast=True) - 1.0, power.to(tl.float32)


@triton.jit
def _minus_log(fraction: tensor, power: tensor) -> tensor:
    s = tl.div_rn(fraction, fraction + 2.0)
    square = s * s
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2.0
    return power * -0.69314718 - s * series


@triton.jit
def _words(key: tl.tuple, tokens: tensor) -> tuple:
    return threefry(key[0], key[1], tokens.to(tl.uint32), tl.full(tokens.shape, 1, tl.uint32))


@triton.jit
def gumbel_ceiling(key: tl.tuple, tokens: tensor) -> tensor:
    """At least `gumbel`, without a logarithm."""
    bits = (_words(key, tokens)[0] >> 8).to(tl.float32).to(tl.int32, bitcast=True)
    return bits.to(tl.float32) * _CEILING_SLOPE + _CEILING_AT_ZERO


@triton.jit
def gumbel(key: tl.tuple, tokens: tensor) -> tensor:
    high, low = _words(key, tokens)
    v = (high >> 8).to(tl.float32) * 2.0**-24 + ((low >> 8) | 1).to(tl.float32) * 2.0**-48
    v = tl.minimum(v, 1 - 2.0**-24)
    fraction, power = _split(1.0 - v)
    fraction, power = _split(_minus_log(tl.where(power == 0, -v, fraction), power))
    return _minus_log(fraction, power)
