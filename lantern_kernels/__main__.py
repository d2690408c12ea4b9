"""`python -m lantern_kernels`: which back ends work here, whether they are right, and how fast."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch

import lantern_kernels as lk

from . import backends


def _requests(
    batch: int, nodes: int, vocabulary: int, device: torch.device
) -> Callable[..., lk.Verdict]:
    """`verify` on seeded requests whose drafts pass about half the time."""
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(batch, nodes, vocabulary, generator=generator)
    uncond = logits + 0.2 * torch.randn(logits.shape, generator=generator)
    index = torch.arange(nodes)
    parents = (index - 1) // 3
    tokens = logits.topk(3).indices[:, parents, (index - 1) % 3]
    ring = torch.arange(1, min(1000, vocabulary // 4) + 1, dtype=torch.int32)
    neighbors = (torch.arange(vocabulary, dtype=torch.int32)[:, None] + ring) % vocabulary
    return functools.partial(
        lk.verify,
        logits.to(device, torch.bfloat16),
        tokens.to(device),
        lk.Tree(parents).to(device),
        rule=lk.Lantern(neighbors.to(device), 0.4),
        uncond_logits=uncond.to(device, torch.bfloat16),
        cfg_scale=3.0,
        top_k=vocabulary // 16,
        uniforms=torch.rand(batch, nodes, generator=generator).to(device),
    )


def _agrees(verify: Callable[..., lk.Verdict], backend: str) -> bool:
    return all(
        verify(temperature=t, backend=backend).tolist()
        == verify(temperature=t, backend="reference").tolist()
        for t in (1.0, 0.0)
    )


def _microseconds(call: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or (sum(times[1:]) < 0.3 and len(times) < 200):
        began = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times[1:])


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m lantern_kernels", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    name = parser.parse_args().device
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"cannot use device {name}: {str(error).splitlines()[0]}")
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"torch {torch.__version__} on {where}")
    print("verify, eager: one request of 59 nodes over 16,384 tokens, with CFG, top-k and Lantern")
    small, timed, failed = _requests(4, 7, 256, device), _requests(1, 59, 16384, device), False
    for backend in backends.NAMES:
        if reason := backends.why_not(backend, device):
            print(f"{backend:10} unusable: {reason}")
            continue
        interpreted = backend == "triton" and device.type == "cpu"
        try:
            right = _agrees(small, backend) and (interpreted or _agrees(timed, backend))
            speed = "interpreted, so not timed"
            if not interpreted:
                speed = (
                    f"{_microseconds(functools.partial(timed, backend=backend), device):,.0f} us"
                )
        except Exception as error:  # the other back ends are still worth a report
            right, speed = False, f"{type(error).__name__}: {error}"
        check = "usable" if backend == "reference" else "matches the reference"
        print(f"{backend:10} {check if right else 'FAILS its check'}; {speed}")
        failed |= not right
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
