"""A quick check before real work, so that a kernel that is wrong on some card is not used."""

import os
from collections.abc import Collection

import torch

from ..dispatch import backends
from . import CASES
from .case import SMALL, Case, Sizes
from .compare import check_eagerly, describe, example

_SLOTS = 1024  # enough that attention splits its keys, and merges them between blocks


def _skipped() -> list[str]:
    names = os.environ.get("LANTERN_SKIP", "").replace(",", " ").split()
    if not set(names) <= set(backends.FUSED):
        raise ValueError(f"LANTERN_SKIP may list {', '.join(backends.FUSED)}, not {names}")
    return names


def _check(case: Case, sizes: Sizes, device: torch.device) -> None:
    while (backend := backends.choose(case.operation, "auto", device)) != "reference":
        example(case, sizes, 0)  # an error here is no fault of the back end's
        try:
            check_eagerly(case, sizes, backend, device)
            return
        except Exception as error:
            reason = f"its {case.operation} failed a check on this device ({describe(error)})"
        try:
            torch.ones(1, device=device).item()
        except RuntimeError:
            # After an illegal access, CUDA refuses all work for the rest of the process.
            skip = ",".join([*_skipped(), backend])
            raise OSError(
                f"the {backend} back end left {device} unusable: {reason}. Run again with "
                f"LANTERN_SKIP={skip}, and please report the output of `lantern check`"
            ) from None
        backends.ban(backend, device, f"{reason}; please report the output of `lantern check`")


def guard(
    device: torch.device,
    dtype: torch.dtype,
    unused: Collection[str] = (),
    *,
    vocabulary: int = SMALL.vocabulary,
    head_width: int = SMALL.head_width,
) -> None:
    """Bans each back end that `auto` would choose and that fails. `auto` warns as it falls back.

    `unused` names operations that need no check. Triton builds other kernels for other sizes, so
    pass the model's.
    """
    device = torch.empty(0, device=device).device  # with its index, as tensors give it
    for backend in _skipped():
        backends.ban(backend, device, "LANTERN_SKIP names it")
    sizes = SMALL._replace(dtype=dtype, head_width=head_width, slots=_SLOTS)
    sizes = sizes._replace(vocabulary=max(vocabulary, SMALL.vocabulary))
    for case in CASES:
        if case.at_start and case.operation not in unused:
            for batch in (SMALL.batch, *case.more_batches):
                _check(case, sizes._replace(batch=batch), device)
    example.cache_clear()
