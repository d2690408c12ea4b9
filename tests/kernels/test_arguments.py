"""Bad arguments raise at once and are named."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import lantern_kernels as lk
from lantern_kernels.dispatch import backends

LOGITS, TOKENS = torch.zeros(2, 3, 5), torch.zeros(2, 3, dtype=torch.int64)
TABLE, Q = torch.zeros(5, 2, dtype=torch.int32), torch.zeros(1, 2, 3, 4)
TREE = lk.Tree.chain(3)

BAD = {
    "logits": [LOGITS[0], LOGITS.double(), LOGITS.numpy(), torch.zeros(2, 257, 1), LOGITS[:, :0],
               torch.zeros(2, 3, 524_289)],
    "tokens": [TOKENS[:1], TOKENS.float(), TOKENS.to("meta"), TOKENS.tolist()],
    "parents": [TOKENS[:, :2], TOKENS[0].float(), [-1, 0, 1], lk.Tree.chain(4),
    lk.Tree(TOKENS[:1])],
    "rule": ["exact", lk.Exact, lk.Rule()],
    "draft_probs": [LOGITS[:1], LOGITS.long()],
    "uncond_logits": [LOGITS[..., :4], LOGITS.to("meta")],
    "cfg_scale": [2.0, float("nan"), torch.ones(3), "1"],
    "temperature": [-1, float("inf"), 1e39, torch.ones(2, 1), None],
    "top_k": [-2, 1.5, torch.ones(2)],
    "top_p": [0, 1.01, float("nan")],
    "token_range": [(2, 2), (-1, 3), (0, 6), 3, (1.0, 2)],
    "uniforms": [TOKENS.half(), torch.zeros(2)],
    "generator": [7],
    "backend": ["fast"],
}  # fmt: skip


@pytest.mark.parametrize(("name", "value"), [(k, v) for k, values in BAD.items() for v in values])
def test_verify(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        lk.verify(**{"logits": LOGITS, "tokens": TOKENS, name: value})


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("delta", lambda: lk.Lantern(TABLE, 1.5)),
        ("delta", lambda: lk.verify(LOGITS, TOKENS, rule=lk.BoundedTV(TABLE, torch.ones(3)))),
        ("ratio", lambda: lk.LanternPP(TABLE, 0.9)),
        ("offset", lambda: lk.Lantern(TABLE, 0.1, offset=-1)),
        ("neighbors", lambda: lk.Lantern(TABLE.float(), 0.1)),
        ("neighbors", lambda: lk.Lantern(np.zeros((2, 4097), np.uint16), 0.1)),
        ("neighbors", lambda: lk.verify(LOGITS, TOKENS, rule=lk.Lantern(TABLE.to("meta"), 0.1))),
        ("tokens", lambda: lk.aggregate(LOGITS, TOKENS, lk.Exact())),
        ("uniforms", lambda: lk.sample(LOGITS, torch.zeros(2, 3, 0))),
        ("k must", lambda: lk.proximity_table(LOGITS[0], 3)),
        ("metric", lambda: lk.proximity_table(LOGITS[0], 1, metric="l1")),
        ("counter", lambda: lk.uniforms(TOKENS[0], TOKENS[0, :2], 3)),
        ("heads", lambda: lk.tree_attention(Q[:, :1], Q, Q, TREE, 0)),
        ("queries", lambda: lk.tree_attention(Q, Q, Q, lk.Tree.chain(2), 0)),
        ("v must", lambda: lk.tree_attention(Q, Q, Q.half(), TREE, 0)),
        ("tree", lambda: lk.tree_attention(Q, Q, Q, TREE.parents, 0)),
        ("prefix_len", lambda: lk.compact_cache(Q, TOKENS[:1], -1)),
        ("cache", lambda: lk.compact_cache(LOGITS, TOKENS, 0)),
    ],
)
def test_the_rest(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


def test_numpy_numbers_and_gradients_are_ordinary():
    logits = LOGITS.clone().requires_grad_()
    p = lk.distribution(logits, top_k=np.int64(2), temperature=np.float32(0.5))
    assert not p.requires_grad and p.sum().item() == pytest.approx(6)


def test_a_named_back_end_says_what_it_needs():
    with pytest.raises(RuntimeError, match="nvcc|move them to a CUDA GPU"):
        lk.verify(LOGITS, TOKENS, backend="cuda")
    with pytest.raises(RuntimeError, match="backend='auto' or 'triton'"):
        lk.uniforms(TOKENS[0], TOKENS[0], 1, backend="cuda")


def test_auto_says_why_it_falls_back(monkeypatch):
    monkeypatch.setattr(
        backends, "why_not", lambda name, _: "an old driver" if name == "cuda" else None
    )
    choose = backends.choose.__wrapped__
    with pytest.warns(UserWarning, match="an old driver"):
        assert choose("verify", "auto", torch.device("cuda", 0)) == "triton"
    assert choose("verify", "auto", torch.device("hpu")) == "reference"


def test_importing_is_light():
    check = "import sys, torch, lantern_kernels; assert not torch.cuda.is_initialized(); "
    check += "assert not {'triton', 'lantern_decode', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lk.distribution(torch.complex(x, -x).conj().imag),  # negated lazily
        lambda x: lk.distribution(x, uncond_logits=AsyncCollectiveTensor(x), cfg_scale=2) + 0,
        torch.func.functionalize(lambda x: lk.distribution(x + 0)),
        torch.vmap(lk.distribution),
    ],
)
def test_tensors_whose_memory_is_not_their_values(call):
    logits = torch.randn(2, 3, 50)
    torch.testing.assert_close(call(logits).tolist(), logits.softmax(2).tolist(), atol=1e-6, rtol=0)
    with pytest.raises(NotImplementedError, match="memory of logits"):
        lk.distribution(AsyncCollectiveTensor(logits), backend="cpu")


def test_a_forked_child_does_not_wait_for_threads_that_it_lacks():
    script = """
import os, signal, torch, lantern_kernels as lk
torch.set_num_threads(2)
seeds = torch.arange(8)
expected = lk.uniforms(seeds, seeds, 9000).tolist()
if not os.fork():
    signal.alarm(30)
    os._exit(lk.uniforms(seeds, seeds, 9000).tolist() != expected)
raise SystemExit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
