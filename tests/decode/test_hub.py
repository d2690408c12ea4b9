"""Checkpoints named as on the hub."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants

import lantern_decode as ld
from lantern_decode.models.loading import outline_model
from support import upstream
from support.hub import serve
from support.models import small_vq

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
    model = ld.load_model("someone/models/gpt.pt", grid=4, heads=2, dtype=torch.float32)
    saved = torch.load(server.root / "someone/drafter/pytorch_model.bin")["fc.weight"]
    found = ld.load_drafter("someone/drafter", model).state_dict()["fc.weight"]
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


@pytest.mark.parametrize("inner", ["", "/model.safetensors"])
def test_a_revision(inner, server):
    other = shutil.copytree(
        server.root / "someone/converted", server.root / "someone/converted@other"
    )
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"block_size": 9}))
    assert ld.load_model(f"someone/converted@other{inner}").grid == 3
    assert ld.load_model(f"someone/converted{inner}").grid == 4
    with pytest.raises(FileNotFoundError, match="Revision Not Found"):
        ld.load_model(f"someone/converted@absent{inner}")


@pytest.mark.parametrize("vq", ["vq.pt", "someone/models/vq.pt", "someone/else/vq.pt", "some/one"])
def test_a_missing_vq_is_found_first(vq, server):
    with pytest.raises(FileNotFoundError, match=vq):
        ld.load_model("someone/models/gpt.pt", vq=vq, grid=4, heads=2)
    assert not server.served


def test_a_vq_on_the_hub_is_found_offline(server, monkeypatch):
    torch.save(small_vq(64).state_dict(), server.root / "someone/models/vq.pt")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert ld.load_model("someone/converted", vq="someone/models/vq.pt").vq.config.codes == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": (16, 24)}, "only square"),
        ({"heads": 8}, "12 heads"),
        ({"tokenizer": "someone/converted"}, "text encoder"),
        ({"vq": "someone/models/small.pt"}, "5 codes, and the model has 16,384"),
    ],
)
def test_a_published_llamagen_is_checked_before_its_download(options, message, server):
    folder = shutil.copytree(
        server.root / "someone/drafter", server.root / "FoundationVision/LlamaGen"
    )
    (folder / "config.json").unlink()
    (folder / "pytorch_model.bin").rename(folder / "c2i_B_384.pt")
    torch.save(small_vq(5).state_dict(), server.root / "someone/models/small.pt")
    outline = outline_model("FoundationVision/LlamaGen/c2i_B_384.pt")
    assert (outline.labels, outline.grid, outline.needs_vq) == (1000, 24, True)
    with pytest.raises(ValueError, match=message):
        ld.load_model("FoundationVision/LlamaGen/c2i_B_384.pt", **options)
    assert server.served <= {"small.pt"}
