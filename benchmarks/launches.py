"""Counts the kernel launches in a step at LlamaGen-XL's shape. It needs no GPU.

python benchmarks/launches.py [-v]

The step runs on the meta device, through the Triton launchers. Each Triton kernel and each of
torch's operations counts as one launch, topk as two and sort as three. Views and allocations count
as none. It is an estimate: cuBLAS may split a product, and a count is not a time.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

import stepping
from lantern_kernels.dispatch import backends

FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
SEVERAL = {"topk": 2, "sort": 3}


class Operations(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if not op.is_view and name not in FREE:
            self.counts[name] += SEVERAL.get(name, 1)
        return op(*args, **(kwargs or {}))


@contextmanager
def counted_kernels(counts: Counter[str]) -> Iterator[None]:
    """Meta tensors go to the Triton back end, whose kernels are counted and not run."""
    usual = backends.choose

    def choose(operation: str, backend: str, device: torch.device) -> str:
        fused = backend == "auto" and "triton" in backends.serving(operation)
        return "triton" if fused and device.type == "meta" else usual(operation, backend, device)

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **options: counts.update([kernel.fn.__name__])

    with (
        mock.patch.object(backends, "choose", choose),
        mock.patch.object(KernelInterface, "__getitem__", launcher),
    ):
        yield


@torch.no_grad()
def count() -> dict[str, Counter[str]]:
    """For each way of drafting, the launches of each kernel and operation."""
    model, network, caption = stepping.llamagen("XL", torch.device("meta"), torch.bfloat16)
    found: dict[str, Counter[str]] = {}
    for name in stepping.DRAFTS:
        counts = found[name] = Counter()
        with counted_kernels(counts):
            _, step = stepping.one_image(stepping.decoder_for(name, model, network), caption)
            step()  # the first also moves constants to the device
            counts.clear()
            with Operations(counts):
                step()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-v", "--verbose", action="store_true", help="list what is launched")
    verbose = parser.parse_args().verbose
    for name, counts in count().items():
        print(f"{name:22} {counts.total():4}")
        if verbose:
            print("    " + ", ".join(f"{kernel} {n}" for kernel, n in counts.most_common()))


if __name__ == "__main__":
    main()
