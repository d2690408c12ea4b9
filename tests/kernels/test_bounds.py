"""No contents make a kernel hang or read outside its inputs.

On a CPU each input touches a page that cannot be read, so one entry too far ends the process. On a
GPU, run this under compute-sanitizer.
"""

import ctypes
import mmap

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support import calls
from support.calls import spoil
from support.cases import random_case, results


def fenced(x, at_end):
    page = mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + offset), page, 0) == 0
    start = page + (size - x.nbytes if at_end else 0)
    return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)


FIELDS = ["logits", "uncond_logits", "draft_probs", "tokens", "parents", "uniforms", "neighbors"]


@pytest.mark.parametrize("victim", FIELDS)
def test_verify(victim, backend, device):
    for seed in range(3 if backend == "triton" and device.type == "cpu" else 24):
        # Triton compiles anew for each mix of dtypes, settings and sizes, so it gets three mixes.
        mix = (0, 1, 7)[seed % 7 % 3] if backend == "triton" else seed
        width = 21_001 if mix % 8 == 7 and seed > 2 else 700 + mix % 4
        case = random_case(mix, nodes=5, vocabulary=width, k=1)
        torch.manual_seed(seed)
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
    expected = tree_leaves(call("reference", *calls.inputs(call, 0)))
    for seed in (0, 3) if backend == "triton" and device.type == "cpu" else range(4):
        inputs = [fenced(spoil(x, seed), seed < 2).to(device) for x in calls.inputs(call, seed)]
        found = tree_leaves(
            calls.CASES[call].call(backend, *inputs)
        )  # in place, between the fences
        assert [x.shape for x in found] == [x.shape for x in expected]
