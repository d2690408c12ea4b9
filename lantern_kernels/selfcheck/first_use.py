"""A quick check before real work, so that a kernel that is wrong on some card is not used."""

import os
import threading
from collections.abc import Collection

import torch

from ..core import checks
from ..dispatch import backends
from .case import SMALL, Case, Sizes
from .catalog import CASES
from .compare import check_eagerly, describe, example
from .machine import find_device

_SLOTS = 1024  # enough that attention splits its keys, and merges them between blocks
_WIDEST_HEAD = 256
_REPORT = "please report the output of `lantern check`"

_checked: set[tuple[str, Sizes, torch.device]] = set()  # by the case's name
_checking = threading.Lock()  # a second thread must not start work before the verdict


def _skipped() -> list[str]:
    names = os.environ.get("LANTERN_SKIP", "").replace(",", " ").split()
    if not set(names) <= set(backends.FUSED):
        raise ValueError(f"LANTERN_SKIP may list {', '.join(backends.FUSED)}, not {names}")
    return names


def _stop_if_unusable(backend: str, device: torch.device, reason: str) -> None:
    """After an illegal access, CUDA refuses all work for the rest of the process."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        skip = ",".join([*_skipped(), backend])
        raise OSError(
            f"the {backend} back end left {device} unusable: {reason}. "
            f"Run again with LANTERN_SKIP={skip}, and {_REPORT}"
        ) from None


def _check(case: Case, sizes: Sizes, device: torch.device) -> None:
    """Follows `auto` from one back end to the next, until one gives the right result."""
    operation = case.operation
    backend = backends.choose(operation, "auto", device)
    while backend != "reference":
        example(case, sizes, 0)  # an error here is not the back end's
        try:
            check_eagerly(case, sizes, backend, device)
            return
        except NotImplementedError:
            backend = backends.next_after(operation, backend, device)
            continue
        except torch.cuda.OutOfMemoryError:
            raise  # this says nothing about the kernel
        except backends.CannotBuild as error:
            _stop_if_unusable(backend, device, str(error))
            backends.ban(backend, device, str(error), operation)
        except Exception as error:
            reason = f"its {operation} failed a check on this device ({describe(error)})"
            _stop_if_unusable(backend, device, reason)
            backends.ban(backend, device, f"{reason}; {_REPORT}", operation)
        backend = backends.choose(operation, "auto", device)


def guard(
    device: torch.device | str,
    dtype: torch.dtype,
    unused: Collection[str] = (),
    *,
    vocabulary: int = SMALL.vocabulary,
    head_width: int = SMALL.head_width,
    logits_dtype: torch.dtype | None = None,
) -> None:
    """Runs a small case of each operation on the back end that `auto` chooses for `device`.

    Where that raises or differs from the reference, `auto` warns, and takes that one operation to
    the next back end for the rest of the process. A second call with the same arguments does
    nothing. Raises OSError if a kernel leaves the device unusable.

    Args:
        unused: names of operations that need no check.
        dtype, vocabulary, head_width: the model's, since Triton builds a kernel for each.
        logits_dtype: of the model's logits, if it is not `dtype`.
    """
    device = find_device(device)
    sizes = SMALL._replace(
        dtype=dtype if dtype in checks.FLOATS else torch.float32,
        head_width=min(head_width, _WIDEST_HEAD),
        logits_dtype=logits_dtype,
        slots=_SLOTS,
        vocabulary=max(vocabulary, SMALL.vocabulary),
    )
    with _checking, torch.autocast("cpu", enabled=False):
        for backend in _skipped():
            backends.ban(backend, device, "LANTERN_SKIP names it")
        for case in CASES:
            key = (case.name, sizes, device)
            if case.at_start and case.operation not in unused and key not in _checked:
                for batch in (SMALL.batch, *case.more_batches):
                    _check(case, sizes._replace(batch=batch), device)
                _checked.add(key)
        example.cache_clear()
