"""Checkpoints named as on the hub."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants

import lantern_decode as ld
from support import upstream
from support.hub import serve

pytestmark = pytest.mark.filterwarnings("error::lantern_decode.models.assumptions.AssumedSetting")


@pytest.fixture
def server(tmp_path, monkeypatch):
    source = upstream.checkpoints("small")
    for name, folder in {
        "converted": "llamagen-t2i/hf",
        "gated": "llamagen-t2i/hf",
        "models": "llamagen-t2i",
        "drafter": "llamagen-t2i/drafter",
    }.items():
        shutil.copytree(source / folder, tmp_path / "someone" / name)
    with serve(tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    "name",
    [
        "converted",
        "converted/model.safetensors",
        "models/hf/config.json",
        "models/hf",
        "models/hf/model.safetensors",
    ],
)
def test_the_config_comes_with_the_weights(name, server, monkeypatch):
    assert ld.load_model(f"someone/{name}").grid == 4
    assert "gpt.pt" not in server.served
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ld.load_model(f"someone/{name}").grid == 4


def test_a_repositorys_folder_in_the_cache(server):
    ld.load_model("someone/converted")
    assert ld.load_model(server.root / "cache/models--someone--converted").grid == 4


def test_absent_kinds_of_file_are_not_reported(server, caplog):
    model = ld.load_model("someone/models/gpt.pt", grid=4, heads=2)
    saved = torch.load(server.root / "someone/drafter/pytorch_model.bin")["fc.weight"]
    found = ld.load_drafter("someone/drafter", model).fc.weight
    assert torch.equal(found.cpu(), saved.to(model.dtype))
    assert "No files matched" not in caplog.text


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("someone/gated", "gated repo.*Accept the licence"),
        ("someone/gated/model.safetensors", "gated repo.*Accept the licence"),
        ("someone/models/gtp.pt", "Entry Not Found.*gtp.pt"),
        ("someone/else", "Repository Not Found"),
        ("checkpoints/gpt.pt", "does not exist"),
    ],
)
def test_the_hubs_reason_is_kept(name, reason, server):
    with pytest.raises(FileNotFoundError, match=reason) as error:
        ld.load_model(name)
    assert "\n" not in str(error.value)


def test_a_repository_of_many_models_lists_them(server):
    with pytest.raises(ValueError, match="someone/models/FILE, from: .*gpt.pt"):
        ld.load_model("someone/models")


@pytest.mark.parametrize("file", ["", "/model.safetensors"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "is a gpt2 model"),
        ({"model_type": "Emu3"}, "BAAI/Emu3-Gen-hf"),
        ({"model_type": "multi_modality"}, "deepseek-community/Janus-Pro-7B"),
        (
            {"model_type": "multi_modality", "language_config": {"hidden_size": 2048}},
            "deepseek-community/Janus-Pro-1B",
        ),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights(config, message, file, server):
    (server.root / "someone/converted/config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        ld.load_model(f"someone/converted{file}")
    assert server.served == {"config.json"}
