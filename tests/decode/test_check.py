import types

import pytest
import torch

from lantern_decode import drafters
from lantern_decode.cli import check
from lantern_kernels.selfcheck.compare import Mismatch


def test_every_draft_decodes_the_demo_model(lantern):
    lines = lantern("check", "--only", "demo").splitlines()
    rows = [line.split()[1:3] for line in lines if line.startswith("demo_images")]
    assert rows == [[name, "ok"] for name in drafters.NAMES]


def test_wrong_tokens_fail():
    tokens = torch.randint(64, (2, 64), generator=torch.Generator().manual_seed(0))
    with pytest.raises(Mismatch, match="outside top-k"):
        check._check_tokens(tokens)


def test_bad_flags_are_named(lantern):
    assert "matches none of tree, verify_exact" in lantern("check", "--only", "nil", fails=True)
    assert "cannot use device" in lantern("check", "--device", "abacus", fails=True)


def test_the_assisted_steps_run():
    for who in ("transformers", "our adapter"):
        tokens, accepted = check.peers.assisted_step(who, torch.device("cpu"))()[:2]
        assert tokens.shape == (1, int(accepted) + 1)


@pytest.mark.parametrize(("device", "guarded"), [("cuda", 1), ("cpu", 0)])
def test_a_gpu_is_checked_before_generating(device, guarded, monkeypatch):
    seen = []
    monkeypatch.setattr(check, "guard", lambda *args, **sizes: seen.append((*args, sizes)))
    model = types.SimpleNamespace(device=torch.device(device), dtype=torch.float16)
    model.vocabulary, model.shape = 99, types.SimpleNamespace(head_dim=100)
    sizes = {"vocabulary": 99, "head_width": 100}
    check.before_generating(model, pools=False)
    assert seen == [(model.device, torch.float16, ["proximity_table"], sizes)] * guarded
