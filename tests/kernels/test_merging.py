"""Attention's last block reads what the other blocks wrote. Only a GPU can run those at once."""

import pytest
import torch

import lantern_kernels as lk
from lantern_kernels.core import hardware


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"], indirect=True)
def test_no_split_is_read_before_it_is_written(backend, device, monkeypatch):
    """Two problems take turns in the same scratch memory, so a stale read changes a result."""
    monkeypatch.setattr(hardware, "key_splits", lambda *_: 8)
    queries = torch.randn(2, 2, 20, 59, 64, device=device).half()
    k, v = torch.randn(2, 2, 20, 1200, 64, device=device).half()
    tree = lk.Tree.chain(59, device=device)

    def attend(q):
        return lk.tree_attention(q, k, v, tree, 1141, backend=backend)

    expected = [attend(q) for q in queries]
    wrong = torch.zeros((), dtype=torch.int64, device=device)

    def step():
        for q, first in zip(queries, expected, strict=True):
            wrong.add_((attend(q) != first).sum())

    replay = lk.capture(step, device)
    for _ in range(20_000):
        replay()
    assert wrong.item() == 0
