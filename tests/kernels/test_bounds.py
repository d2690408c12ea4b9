"""No contents make a kernel hang or read outside its inputs.

On a CPU each input touches a page that cannot be read, so one entry too far ends the process. On a
GPU, run this under compute-sanitizer.
"""

import ctypes
import mmap

import pytest
import torch

from support import calls
from support.cases import random_case, results


def fenced(x, at_end):
    page = mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + offset), page, 0) == 0
    start = page + (size - x.nbytes if at_end else 0)
    return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)


def spoil(x, seed):
    """Random bits in some entries. For odd seeds floats stay finite, so that the row is used."""
    noise = torch.randint(256, (x.nbytes,), dtype=torch.uint8).view(x.dtype).view(x.shape)
    if seed % 2 and x.is_floating_point():
        noise = noise.nan_to_num(0, 0, 0).abs()
    elif seed % 2:
        noise = x + torch.randint_like(x, -9, 10)  # just out of range is likelier to slip through
    return torch.where(torch.rand(x.shape) < [1, 0.3, 0.02][seed % 3], noise, x)


FIELDS = ["logits", "uncond_logits", "draft_probs", "tokens", "parents", "uniforms", "neighbors"]


@pytest.mark.parametrize("victim", FIELDS)
def test_verify(victim, backend, device):
    for seed in range(3 if backend == "triton" and device.type == "cpu" else 24):
        width = 21_001 if seed % 8 == 7 else 700 + seed % 4
        case = random_case(seed, nodes=5, vocabulary=width, k=1)
        case.rule, case.value, case.neighbors = "lantern", 0.3, torch.randint(width, (width, 9))
        case.uncond_logits, case.draft_probs = case.logits.flip(0), torch.rand(case.logits.shape)
        setattr(case, victim, spoil(getattr(case, victim), seed))
        for name in FIELDS:
            setattr(case, name, fenced(getattr(case, name), seed % 5 < 3))
        for tokens, nodes, _, status in results(case.run(backend, device)):
            assert (status == 0) == (nodes[:1] == [0])
            assert all(0 <= token < width for token in tokens)
            assert nodes == sorted(set(nodes))


@pytest.mark.parametrize(("call", "backend"), calls.PAIRS, indirect=["backend"])
def test_every_operation(call, backend, device):
    expected = call("reference", *calls.inputs(call, 0))
    for seed in range(4):
        inputs = [fenced(spoil(x, seed), seed < 2).to(device) for x in calls.inputs(call, seed)]
        found = call(backend, *inputs)
        assert [x.shape for x in found] == [x.shape for x in expected]
