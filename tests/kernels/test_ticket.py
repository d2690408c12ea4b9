"""The counter that finds a launch's last block lives in memory that nobody zeroes."""

import pytest
import torch

import lantern_kernels as lk


def verify(seed, backend, device):
    torch.manual_seed(seed)
    logits = torch.randn(1, 3, 16, device=device)
    best = logits.argmax(-1)
    verdict = lk.verify(logits, best.roll(1, 1), temperature=0, backend=backend)
    assert torch.equal(verdict.tokens, best)


def attend(seed, backend, device):
    torch.manual_seed(seed)
    dtype = torch.float16 if backend == "cuda" else torch.float32
    q = torch.randn(1, 1, 1, 16, device=device).to(dtype)
    k = torch.randn(1, 1, 600, 16, device=device).to(dtype)
    found = lk.tree_attention(q, k, k, lk.Tree.chain(1), 599, backend=backend)
    expected = (q.float() @ k.float().mT / 4).softmax(-1) @ k.float()
    tolerances = {"atol": 1e-3, "rtol": 0} if dtype == torch.float16 else {}
    torch.testing.assert_close(found.float(), expected, **tolerances)


@pytest.mark.parametrize("word", [0, -1, 0x7FB5C3A96E1D8400 ^ 512, 1])
@pytest.mark.parametrize("backend", ["cuda", "triton"], indirect=True)
@pytest.mark.parametrize("check", [verify, attend])
def test_memory_of_any_contents_serves_twice(check, backend, word, device, monkeypatch):
    """Fresh memory holds `word`. The second launch gets what the first left, as in a graph."""
    made = {}

    def recycling(make):
        def empty(*args, **options):
            fresh = make(*args, **options)
            if fresh.dtype != torch.int64 or not fresh.numel():
                return fresh
            return made.setdefault(fresh.shape, fresh.fill_(word))

        return empty

    monkeypatch.setattr(torch, "empty", recycling(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", recycling(torch.Tensor.new_empty))
    check(0, backend, device)
    check(1, backend, device)
