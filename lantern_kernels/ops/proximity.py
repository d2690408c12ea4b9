"""The table of each code's nearest neighbors."""

import torch
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import proximity as reference


def _fake(codes: Tensor, k: int, norms: Tensor | None) -> Tensor:
    return codes.new_empty((codes.shape[0], k), dtype=torch.int32)


_call = library.define(reference.proximity_table, _fake)


def proximity_table(
    codebook: Tensor, k: int, *, metric: str = "l2", backend: str = "auto"
) -> Tensor:
    """int32 [C,k]: the nearest other codes to each row of `codebook` [C,D], nearest first.

    The lower id wins a tie. `metric` is "l2" or "cosine". If the model normalises its codes on
    use, as LlamaGen does, pass them normalised.
    """
    checks.tensor("codebook", codebook, checks.FLOATS, layout="[C,D]")
    checks.size("codebook", "codes", codebook.shape[0], checks.MAX_VOCABULARY)
    checks.size("codebook", "columns", codebook.shape[1], 2**16)
    k = checks.integer("k", k, 1, checks.MAX_NEIGHBORS)
    if k >= codebook.shape[0]:
        raise ValueError(f"k must be below the codebook's {codebook.shape[0]} codes, not {k}")
    if metric not in ("l2", "cosine"):
        raise ValueError(f"metric must be 'l2' or 'cosine', not {metric!r}")
    codes = codebook.detach()
    norms = None
    if metric == "cosine":
        # Back ends divide by these themselves, so that one need not copy the codebook.
        norms = torch.linalg.vector_norm(codes, dim=1, dtype=torch.float32)
        norms = torch.where(norms == 0, torch.inf, norms)
    return _call(codes, k, norms, backend)
