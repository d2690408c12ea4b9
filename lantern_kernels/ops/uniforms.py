"""Random numbers that depend only on a seed and a counter."""

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import uniforms as reference


def _fake(seeds: Tensor, counter: Tensor, n: int) -> Tensor:
    return seeds.new_empty((seeds.shape[0], n), dtype=torch.float32)


_call = library.define(reference.uniforms, _fake)


def uniforms(seeds: Tensor, counter: Tensor, n: int, *, backend: str = "auto") -> Tensor:
    """fp32 [B,n] in [0,1). Row b depends only on `seeds[b]` and `counter[b]`, on any back end.

    Advance `counter` on the device between steps. A larger `n` extends a row without changing it.
    """
    checks.tensor("seeds", seeds, checks.INDICES, layout="[B]")
    checks.tensor("counter", counter, checks.INDICES, seeds.shape, seeds.device)
    return _call(seeds, counter, checks.integer("n", n, 0, 2**30), backend)
