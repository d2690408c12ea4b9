import argparse
import json
import pathlib

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import lantern_decode as ld
from lantern_decode.io.checkpoints import locate
from lantern_decode.models.eagle import save_drafter
from support.models import drafter_for, llamagen, save, small_vq

SIZES = {"grid": 4, "heads": 2, "device": "cpu"}


@pytest.fixture
def folder(tmp_path):
    save(llamagen(), tmp_path)
    return tmp_path


def same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", ["model", "module", "state_dict", None])
def test_every_wrapper(wrapper, folder):
    state = torch.load(folder / "gpt.pt")["model"]
    torch.save(
        {wrapper: state, "args": argparse.Namespace(lr=1)} if wrapper else state, folder / "x.pt"
    )
    same(ld.load_model(folder / "x.pt", vq=folder / "vq.pt", **SIZES), llamagen())


def test_shards_and_the_grid_in_a_name(folder):
    state = torch.load(folder / "gpt.pt")["model"]
    shard = {key: f"part{i % 2}.safetensors" for i, key in enumerate(state)}
    for name in set(shard.values()):
        save_file({key: state[key] for key in state if shard[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard}))
    same(ld.load_model(folder, vq=folder / "vq.pt", **SIZES), llamagen())
    assert ld.load_model((folder / "gpt.pt").rename(folder / "c2i_XL_384.pt"), heads=2).grid == 24


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_checkpoints_code_does_not_run(tmp_path):
    torch.save({"model": Touch(tmp_path / "ran")}, tmp_path / "gpt.pt")
    with pytest.raises(ValueError, match="would run code"):
        ld.load_model(tmp_path / "gpt.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["gpt.pt", "drafter/model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file(name, kept, folder):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ValueError, match="not a checkpoint"):
        ld.load_drafter(folder / "drafter", ld.load_model(folder / "gpt.pt", **SIZES))


def test_mismatched_files(folder):
    torch.save(small_vq(5).state_dict(), folder / "other.pt")
    for message, name, options in [
        ("not a LlamaGen model", "vq.pt", SIZES),
        ("not a VQGAN", "gpt.pt", SIZES | {"vq": folder / "gpt.pt"}),
        ("5 codes", "gpt.pt", SIZES | {"vq": folder / "other.pt"}),
        ("give --heads", "gpt.pt", {}),
        ("3 heads", "gpt.pt", {"heads": 3}),
        ("LlamaGen, Anole, Lumina-mGPT, Janus-Pro and Emu3", "drafter", {}),
        ("device", "gpt.pt", {"device": "abacus"}),
    ]:
        with pytest.raises(ValueError, match=message):
            ld.load_model(folder / name, **options)
    with pytest.raises(ValueError, match="not a drafter for this model"):
        ld.load_drafter(folder / "drafter", llamagen(vocabulary=13))
    with pytest.raises(ValueError, match="not an EAGLE drafter"):
        ld.load_drafter(folder / "gpt.pt", llamagen())


def test_a_drafter_keeps_lanterns_names_and_a_version(tmp_path):
    model = llamagen()
    drafter = drafter_for(model, input_norm=True, head_norm=True)
    save_drafter(drafter, tmp_path, torch.float32)
    layer = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    layer += ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
    names = {key.rpartition(".")[0] for key in load_file(tmp_path / "model.safetensors")}
    assert names == {"embed_tokens", "fc", *(f"layers.0.{name}" for name in layer)}
    same(ld.load_drafter(tmp_path, model), drafter)
    (tmp_path / "config.json").write_text('{"lantern_kernels_format": 2}')
    with pytest.raises(ValueError, match="newer"):
        ld.load_drafter(tmp_path, model)


def test_hub_names(folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, file: folder / file)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["README.md", "gpt.pt"])
    folders = {"someone/models": folder, "someone/drafter": folder / "drafter"}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: folders[name])
    model = ld.load_model("someone/models/gpt.pt", vq="someone/models/vq.pt", **SIZES)
    same(ld.load_drafter("someone/drafter", model), drafter_for(model))
    with pytest.raises(ValueError, match="someone/models/FILE, from: gpt.pt$"):
        locate("someone/models")
    with pytest.raises(FileNotFoundError, match="the hub did not serve it"):
        locate("someone/else")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        locate("checkpoints/gpt.pt")


def test_an_unsupported_hub_model_is_refused_before_its_weights(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    asked = []

    def download(name, allow_patterns):
        asked.append(allow_patterns)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(ValueError, match="is a gpt2 model"):
        ld.load_model("someone/text-model")
    assert len(asked) == 1 and "*.json" in asked[0]


def test_captions_through_flan_t5(hub, tmp_path):
    name = hub("google/flan-t5-small")
    save(llamagen(caption=(8, 512)), tmp_path)
    model = ld.load_model(tmp_path / "gpt.pt", **SIZES)
    short, long = "A red  FOX", "a lighthouse on a cliff at night under a sky full of stars"
    assert len(ld.Decoder(model).generate([short, long])) == 2
    assert model.captions.name == name
    options = {"padding": "max_length", "max_length": 8, "truncation": True, "return_tensors": "pt"}
    padded = model.captions.tokenizer(["a red fox", long], **options)  # as LlamaGen encodes them
    states = model.captions.encoder(**padded).last_hidden_state
    for caption, row, mask in zip((short, long), states, padded.attention_mask, strict=True):
        torch.testing.assert_close(model.captions(caption), row[mask.bool()])
    (tmp_path / "narrow").mkdir()
    save(llamagen(caption=(8, 5)), tmp_path / "narrow")
    with pytest.raises(ValueError, match="its width is 512, and the model reads 5"):
        ld.load_model(tmp_path / "narrow/gpt.pt", text_encoder=name, **SIZES).check(short)
