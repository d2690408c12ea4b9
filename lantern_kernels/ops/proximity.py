"""The table of each code's nearest neighbors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks
from ..dispatch import library
from ..reference import proximity as reference


def _fake(codes: Tensor, k: int) -> Tensor:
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
    if metric == "cosine":
        # Unit vectors order alike under both metrics. A zero code gets an axis of its own, which
        # puts it at a right angle to the rest.
        codes = F.normalize(codes.float(), dim=1, eps=1e-30)
        codes = torch.cat([codes, (codes == 0).all(1, keepdim=True).float()], 1)
    return _call(codes, k, backend)
