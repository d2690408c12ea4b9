"""The self-check's cases at their smallest, for the tests that run every operation."""

import torch

from lantern_kernels import selfcheck
from lantern_kernels.dispatch import backends
from lantern_kernels.selfcheck.case import SHORT_TREE, TINY

STATIC = SHORT_TREE


def _on_copies(function):
    def call(backend, *inputs):
        return function(backend, *[x.clone() for x in inputs])

    call.__name__ = function.__name__
    return call


# By a function of a back end and tensors, which changes none of them.
CASES = {_on_copies(case.call) if case.in_place else case.call: case for case in selfcheck.CASES}
INPUTS = list(CASES)


def _declines(backend, case):
    """CUDA's attention takes 16-bit floats only, and just one case has them at every size."""
    return (
        backend == "cuda" and case.operation == "tree_attention" and case.name != "half_attention"
    )


PAIRS = [
    (call, name)
    for call, case in CASES.items()
    for name in ("reference", *backends.serving(case.operation))
    if not _declines(name, case)
]
_NAMED = {call.__name__: call for call in CASES}
verify_static, tree_attention, compact_cache = (
    _NAMED[name] for name in ("verify_static", "tree_attention", "compact_cache")
)


def inputs(call, seed, device="cpu"):
    return [x.to(device) for x in CASES[call].inputs(TINY, seed)]


def spoil(x, seed):
    """Random bits in some entries. For odd seeds floats stay finite, so that the row is used."""
    noise = torch.randint(256, (x.nbytes,), dtype=torch.uint8).view(x.dtype).view(x.shape)
    if seed % 2 and x.is_floating_point():
        noise = noise.nan_to_num(0, 0, 0).abs()
    elif seed % 2:
        noise = x + torch.randint_like(x, -9, 10)  # just out of range is likelier to slip through
    return torch.where(torch.rand(x.shape) < [1, 0.3, 0.02][seed % 3], noise, x)
