import types
from pathlib import Path

import pytest
import torch

from lantern_decode.engine.guard import check_kernels
from lantern_decode.evaluation import peers
from lantern_decode.evaluation.selfcheck import _check_tokens
from lantern_decode.method import DRAFTS
from lantern_kernels import selfcheck

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_every_draft_decodes_the_demo_model(lantern):
    lines = lantern("check", "--only", "demo").splitlines()
    rows = [line.split()[1:3] for line in lines if line.startswith("demo_images")]
    assert rows == [[name, "ok"] for name in DRAFTS]


def test_wrong_tokens_fail():
    tokens = torch.randint(64, (2, 64), generator=torch.Generator().manual_seed(0))
    with pytest.raises(selfcheck.Mismatch, match="outside top-k"):
        _check_tokens(tokens)


def test_bad_flags_are_named(lantern):
    assert "matches none of tree, verify_exact" in lantern("check", "--only", "nil", fails=True)


@pytest.mark.parametrize("device", ["abacus", "meta"])
def test_a_device_that_cannot_compute_is_refused(device, lantern, tmp_path):
    generate = ["generate", "--model", "demo", "--label", 0, "--out", tmp_path]
    for command in (["check"], ["demo", "--out", tmp_path], generate):
        assert f"cannot use device {device}" in lantern(*command, "--device", device, fails=True)


def test_the_assisted_steps_run():
    for who in ("transformers", "our adapter"):
        tokens, accepted = peers.assisted_step(who, torch.device("cpu"))()[:2]
        assert tokens.shape == (1, int(accepted) + 1)


@pytest.mark.parametrize(("device", "guarded"), [("cuda", 1), ("cpu", 0)])
def test_a_gpu_is_checked_at_the_models_sizes(device, guarded, monkeypatch):
    seen = []
    monkeypatch.setattr(selfcheck, "guard", lambda *args, **sizes: seen.append((*args, sizes)))
    model = types.SimpleNamespace(
        device=torch.device(device),
        dtype=torch.float16,
        vocabulary=99,
        shape=types.SimpleNamespace(head_dim=100),
    )
    check_kernels(model)
    sizes = {"vocabulary": 99, "head_width": 100, "logits_dtype": torch.float32}
    assert seen == [(model.device, torch.float16, ["proximity_table"], sizes)] * guarded
