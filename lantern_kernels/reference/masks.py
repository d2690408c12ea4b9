"""Which tokens a caller has masked.

A *hard* mask is -inf or the dtype's lowest value, in either row. It has probability 0.

Hosts also write finite stand-ins such as -1e4 or -1e9, which no absolute test can tell from logits
under a very low temperature. A stand-in keeps whatever probability the formulas give it, as it does
in the host's own sampler, and that is normally 0. But it never pools.
"""

import torch
from torch import Tensor

MASK_GAP = 1000.0  # a stand-in lies more than this below its row's maximum


def hard_masks(logits: Tensor) -> Tensor:
    """bf16's lowest value counts in fp32 too, where it arrives by `.float()`."""
    narrow = torch.float16 if logits.dtype == torch.float16 else torch.bfloat16
    return logits <= torch.finfo(narrow).min


def far_below(logits: Tensor) -> Tensor:
    return logits.amax(-1, keepdim=True) - logits > MASK_GAP


def all_masks(z: Tensor, cond: Tensor, uncond: Tensor | None) -> Tensor:
    """bool [...,V]: the tokens that may not pool. `z` has -inf at the hard masks.

    Guidance can cancel a stand-in that only one row has, so each row is tested too. There a logit
    must also be below -MASK_GAP, which spares the fused kernels two maxima on ordinary rows.
    """
    masked = far_below(z)
    if uncond is not None:
        for row in (cond.float(), uncond.float()):
            masked = masked | ((row < -MASK_GAP) & far_below(row))
    return masked
