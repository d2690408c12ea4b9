"""Compares a back end with the reference, which runs on the CPU whatever the device."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ..graphs import capture
from .case import Case, Sizes


class Mismatch(Exception):
    """A back end ran, and gave a wrong result."""


def _wrong(found: Tensor, expected: Tensor) -> Tensor:
    if not expected.is_floating_point():
        return found != expected
    # A few roundings of a 16-bit float, in the entry itself or in terms of the usual size.
    tolerance = 1e-3 if expected.dtype == torch.float32 else 4e-2
    usual = float(expected.double().nan_to_num(0, 0, 0).square().mean().sqrt())
    return ~found.float().isclose(expected.float(), tolerance, tolerance * usual, equal_nan=True)


def compare(found: object, expected: Sequence[Tensor], when: str = "") -> None:
    for index, (ours, right) in enumerate(zip(tree_flatten(found)[0], expected, strict=True)):
        ours = ours.cpu()
        where = f"{when}output {index}"
        if (ours.shape, ours.dtype) != (right.shape, right.dtype):
            raise Mismatch(f"{where} is {ours.dtype} {list(ours.shape)}")
        wrong = _wrong(ours, right).nonzero()
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise Mismatch(
                f"{where} differs in {len(wrong):,} of {ours.numel():,} entries; "
                f"at {list(at)} it is {ours[at].item():.6g}, not {right[at].item():.6g}"
            )


@functools.lru_cache(2)
def example(case: Case, sizes: Sizes, seed: int) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs, which must not be changed, and their right outputs."""
    inputs = case.inputs(sizes, seed)
    with torch.no_grad():
        outputs, _ = tree_flatten(case.call("reference", *(x.clone() for x in inputs)))
    return inputs, outputs


@torch.no_grad()
def check_eagerly(case: Case, sizes: Sizes, backend: str, device: torch.device) -> list[Tensor]:
    """Raises unless the result is right. Returns the inputs, on `device`."""
    inputs, expected = example(case, sizes, 0)
    held = [x.to(device, copy=True) for x in inputs]
    compare(case.call(backend, *held), expected)
    return held


def check_in_a_graph(case: Case, sizes: Sizes, backend: str, held: Sequence[Tensor]) -> None:
    """The graph is recorded on one example, and must then serve another."""
    step = capture(functools.partial(case.call, backend, *held), held[0].device)
    for seed in (0, 0, 1):
        inputs, expected = example(case, sizes, seed)
        for old, new in zip(held, inputs, strict=True):
            old.copy_(new)
        compare(step(), expected, "in a graph, ")


def describe(error: BaseException) -> str:
    """One line. A compiler's error ends with its cause, and others begin with it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    line = lines[-1] if "Compilation" in type(error).__name__ else lines[0]
    return line if isinstance(error, Mismatch) else f"{type(error).__name__}: {line}"
