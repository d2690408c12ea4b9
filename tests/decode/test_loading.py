import argparse
import json
import pathlib
import re
import shutil
import tarfile
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import lantern_decode as ld
from lantern_decode.io.checkpoints import read_weights
from lantern_decode.models.assumptions import AssumedSetting
from lantern_decode.models.eagle import save_drafter
from support import upstream
from support.models import drafter_for, llamagen, save, small_vq

pytestmark = pytest.mark.filterwarnings("error::lantern_decode.models.assumptions.AssumedSetting")

SIZES = {"grid": 4, "heads": 2, "device": "cpu", "dtype": torch.float32}


@pytest.fixture
def folder(tmp_path):
    save(llamagen(), tmp_path)
    return tmp_path


def same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", ["model", "module", "state_dict", "ema", None])
def test_every_wrapper(wrapper, folder):
    state = torch.load(folder / "gpt.pt")["model"]
    torch.save(
        {wrapper: state, "args": argparse.Namespace(lr=1)} if wrapper else state, folder / "x.pt"
    )
    same(ld.load_model(folder / "x.pt", vq=folder / "vq.pt", **SIZES), llamagen())


def test_shards(folder):
    state = torch.load(folder / "gpt.pt")["model"]
    shard = {key: f"model-{i % 2}-of-2.safetensors" for i, key in enumerate(state)}
    for name in set(shard.values()):
        save_file({key: state[key] for key in state if shard[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard}))
    for name in ("", "model-1-of-2.safetensors", "model.safetensors.index.json"):
        same(ld.load_model(folder / name, vq=folder / "vq.pt", **SIZES), llamagen())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("^", "module._orig_mod."),
        ("^", "model.gpt."),
        (r"(layers\.\d+\.)", r"\1_orig_mod."),
        (r"(layers\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_a_trainers_wrappers_in_key_names(old, new, folder):
    state = torch.load(folder / "gpt.pt")["model"]
    torch.save({re.sub(old, new, key): state[key] for key in state}, folder / "x.pt")
    same(ld.load_model(folder / "x.pt", vq=folder / "vq.pt", **SIZES), llamagen())


@pytest.mark.parametrize("file", ["gpt.pt", "hf/model.safetensors"])
def test_errors_use_the_files_key_names(file, tmp_path):
    state = read_weights(upstream.checkpoints("small") / "llamagen-t2i" / file)
    for key in [key for key in state if "layers.1" not in key]:
        save_file({name: state[name] for name in state if name != key}, tmp_path / "x.safetensors")
        with pytest.raises(ValueError, match=f"(its|no) {key}"):
            ld.load_model(tmp_path / "x.safetensors", **SIZES)


@pytest.mark.parametrize(
    ("saved", "grid"),
    [
        ({"args": argparse.Namespace(image_size=384, downsample_size=16)}, 24),
        ({"args": argparse.Namespace(image_size=256, downsample_size=8, out=pathlib.Path())}, 32),
        ({"args": {"image_size": 448}}, 28),
        ({"args": {"image_size": [384, 384], "downsample_size": 16.0}}, 24),
        ({"args": {"block_size": 577, "image_size": 384}}, 24),
        ({"config": {"block_size": 9}}, 3),
    ],
)
def test_the_grid_that_a_trainer_recorded(saved, grid, folder):
    path = folder / "c2i_B_256.pt"  # which the record overrules
    torch.save(torch.load(folder / "gpt.pt") | saved, path)
    assert ld.load_model(path, heads=2).grid == grid
    with pytest.warns(AssumedSetting, match=f"records grid {grid}, but --grid 5"):
        assert ld.load_model(path, heads=2, grid=5).grid == 5


def test_the_epsilon_and_rotary_base_that_a_config_records(folder):
    (folder / "config.json").write_text('{"rms_norm_eps": 0.1, "rope_base": 100}')
    model = ld.load_model(folder / "gpt.pt", **SIZES)
    assert {model.norm.eps, *(layer.eps for layer in model.layers)} == {0.1}
    assert model.rotary.rates.tolist() == pytest.approx([1, 0.1, 1, 0.1])


def test_a_drafters_errors_use_its_key_names(folder):
    state, model = read_weights(folder / "drafter"), llamagen()
    for key in state.keys() - {"fc.bias"}:  # which is optional
        save_file({name: state[name] for name in state if name != key}, folder / "x.safetensors")
        with pytest.raises(ValueError, match=f"(its|no) {key}"):
            ld.load_drafter(folder / "x.safetensors", model)


def test_a_stored_rotary_table_gives_the_grid_and_the_heads(folder):
    state = torch.load(folder / "gpt.pt")["model"] | {"freqs_cis": torch.zeros(1 + 25, 2, 2)}
    torch.save(state, folder / "x.pt")
    model = ld.load_model(folder / "x.pt")
    assert (model.grid, model.shape.heads) == (5, 4)


def test_a_config_beside_the_weights_counts_if_it_fits(folder):
    config = {"block_size": 25, "num_attention_heads": 4, "hidden_size": 16}
    (folder / "config.json").write_text(json.dumps(config))
    model = ld.load_model(folder / "gpt.pt")
    assert (model.grid, model.shape.heads) == (5, 4)
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 32}))
    assert ld.load_model(folder / "gpt.pt", **SIZES).grid == 4


def test_a_record_that_gives_no_grid_is_no_refusal(folder):
    state = torch.load(folder / "gpt.pt") | {"args": {"image_size": (256, 512)}}
    torch.save(state, folder / "gpt.pt")
    assert ld.load_model(folder / "gpt.pt", **SIZES).grid == 4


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


def test_archives_that_an_older_torch_would_run_are_not_opened(folder, monkeypatch):
    shutil.copy(folder / "gpt.pt", folder / "script.pt")
    with zipfile.ZipFile(folder / "script.pt", "a") as archive:
        archive.writestr("gpt/constants.pkl", b"")  # the mark of TorchScript
    with tarfile.open(folder / "tar.pt", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    monkeypatch.delattr(torch, "load")
    for name in ("script.pt", "tar.pt"):
        with pytest.raises(ValueError, match="would run code"):
            ld.load_model(folder / name)


@pytest.mark.parametrize("name", ["gpt.pt", "drafter/model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file(name, kept, folder):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ValueError, match="not a checkpoint"):
        ld.load_drafter(folder / "drafter", ld.load_model(folder / "gpt.pt", **SIZES))


def test_mismatched_files(folder):
    torch.save(small_vq(5).state_dict(), folder / "other.pt")
    (folder / "converted").mkdir()
    (folder / "converted/config.json").write_text('{"model_type": "llama", "block_size": 16}')
    for message, name, options in [
        ("not a LlamaGen model", "vq.pt", SIZES),
        ("not a VQGAN", "gpt.pt", SIZES | {"vq": folder / "gpt.pt"}),
        ("5 codes", "gpt.pt", SIZES | {"vq": folder / "other.pt"}),
        ("--heads N", "gpt.pt", {}),
        ("3 heads", "gpt.pt", {"heads": 3, "grid": 4}),
        ("LlamaGen, Anole, Lumina-mGPT, Janus-Pro and Emu3", "drafter", {}),
        ("text encoder", "gpt.pt", {"tokenizer": folder}),
        ("name a folder", "gpt.pt", {"family": "anole"}),
        ("llama model, so its family is not janus", "converted", {"family": "janus"}),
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
