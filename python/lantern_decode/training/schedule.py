"""The learning-rate schedule."""

import math


def warm_cosine(step: int, warmup: int, steps: int) -> float:
    """The share of the peak rate: a linear rise, then half a cosine down to 2%."""
    return min(1, (step + 1) / max(1, warmup)) * (0.51 + 0.49 * math.cos(math.pi * step / steps))
