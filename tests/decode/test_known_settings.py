"""A setting that weights do not show is known, or refused with its flag and its likely value."""

import argparse
import json
import subprocess
import sys

import pytest
import torch

import lantern_decode as ld
from lantern_decode import demo
from lantern_decode.errors import BadValue
from lantern_decode.models import chameleon
from lantern_decode.models.base import Shape
from lantern_decode.models.eagle import save_drafter
from lantern_decode.models.layers import LLAMAGEN_KEYS, split_blocks
from lantern_decode.models.llamagen import LlamaGen
from lantern_decode.models.loading import outline_model
from lantern_decode.models.weights import weightless
from support import upstream
from support.models import drafter_for, llamagen, save

pytestmark = pytest.mark.filterwarnings("error::lantern_decode.AssumedSetting")

B = Shape(12, 12, 12, 64, 768, 8)
XL = Shape(36, 20, 20, 64, 1280, 8)
THREE_BILLION = Shape(24, 32, 32, 100, 3200, 8)


def hollow(path, shape, captions=False, **saved):
    """Writes a checkpoint of this shape, whose weights are all views of one number."""
    with weightless():
        model = LlamaGen(shape, 16, 4, labels=0 if captions else 1000)
    state = split_blocks(model.state_dict(), LLAMAGEN_KEYS, shape)
    zero = torch.zeros(())
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": {key: zero.expand(x.shape) for key, x in state.items()}, **saved}, path)
    return path


@pytest.mark.parametrize(
    ("name", "shape", "grid"),
    [
        ("c2i_B_256.pt", B, 16),
        ("XL_256/c2i_B_384.pt", B, 24),
        ("c2i_3B_384.pt", THREE_BILLION, 24),
        ("t2i_XL_stage1_256.pt", XL, 16),
        ("t2i_XL_stage2_512.pt", XL, 32),
        ("models--jadohu--LlamaGen-T2I/snapshots/a384b/pytorch_model.bin", XL, 16),
        ("LlamaGen-T2I-2/pytorch_model.bin", XL, 32),
    ],
)
def test_a_published_name_and_shape_need_no_flags(name, shape, grid, tmp_path):
    model = outline_model(hollow(tmp_path / name, shape, captions="t2i" in name.lower()))
    assert (model.grid, model.shape) == (grid, shape)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt.pt", "--grid 16 --heads 12"),
        ("c2i_B_256/finetuned.pt", "--grid 16 --heads 12"),
        ("c2i_B_384_ema.pt", "--grid 24 --heads 12"),
        ("c2i_XL_384.pt", "--grid 24 --heads 12"),  # a published name, but not its shape
        ("c2i_B_512.pt", "--grid 32 --heads 12"),
        ("bs256_384x384_step_512.pt", "--grid 24 --heads 12"),
        ("c2i_B_256_ds8.pt", "--grid 32 --heads 12"),
        ("B_448/checkpoints/0000512.pt", "--grid 28 --heads 12"),
    ],
)
def test_any_other_name_only_suggests(name, flags, tmp_path_factory):
    path = hollow(tmp_path_factory.mktemp("named") / name, B)
    with pytest.raises(BadValue, match=f"probably {flags}$"):
        ld.load_model(path)
    with pytest.raises(BadValue, match="probably --heads 12$"):
        ld.load_model(path, grid=8)
    assert outline_model(path, grid=8, heads=6).shape.heads == 6


def test_llamagens_trainer_records_both(tmp_path):
    args = argparse.Namespace(gpt_model="GPT-B", image_size=384, downsample_size=16)
    path = hollow(tmp_path / "0005000.pt", B, args=args)
    assert (outline_model(path).grid, outline_model(path).shape.heads) == (24, 12)
    with pytest.raises(BadValue, match="12 heads, so --heads 6 would draw noise"):
        outline_model(path, heads=6)


def test_a_shared_config_does_not_settle_another_size(tmp_path):
    (tmp_path / "config.json").write_text('{"block_size": 256, "n_head": 12, "dim": 768}')
    assert outline_model(hollow(tmp_path / "tuned_256.pt", B)).grid == 16
    assert outline_model(hollow(tmp_path / "c2i_B_384.pt", B)).grid == 24
    with pytest.raises(BadValue, match="probably --grid 24$"):
        outline_model(hollow(tmp_path / "tuned_384.pt", B))


@pytest.mark.parametrize("author", ["ours", "LANTERN's"])
def test_a_drafters_config_is_not_the_models(author, tmp_path):
    model = llamagen()
    save(model, tmp_path)
    save_drafter(drafter_for(model), tmp_path, torch.float32, model)
    if author != "ours":
        config = json.loads((tmp_path / "config.json").read_text())
        del config["lantern_kernels_format"]
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert ld.load_model(tmp_path / "gpt.pt", grid=4, heads=2).norm.eps == 1e-5
    with pytest.raises(BadValue, match="its grid or heads"):
        ld.load_model(tmp_path / "gpt.pt")


@pytest.mark.parametrize(
    ("config", "grid", "refusal"),
    [
        ({"input_type": "t2i2"}, 32, None),
        ({"input_type": "t2i2"}, 16, "grid of 32, and the model's is 16"),
        ({"input_type": "t2i"}, 16, None),
        ({"input_type": "t2i"}, 32, "grid of 16, and the model's is 32"),
        ({"input_type": "c2i"}, 24, "the model reads captions"),
    ],
)
def test_lanterns_drafter_serves_its_own_grid(config, grid, refusal, tmp_path):
    model = llamagen(grid=grid, caption=(8, 6))
    save_drafter(drafter_for(model), tmp_path, torch.float32)
    (tmp_path / "config.json").write_text(json.dumps(config))
    if refusal is None:
        assert ld.load_drafter(tmp_path, model).shape.width == model.shape.width
    else:
        with pytest.raises(BadValue, match=refusal):
            ld.load_drafter(tmp_path, model)


def test_our_drafter_records_its_grid(tmp_path):
    save_drafter(drafter_for(llamagen()), tmp_path, torch.float32, llamagen())
    ld.load_drafter(tmp_path, llamagen())
    with pytest.raises(BadValue, match="grid of 4, and the model's is 5"):
        ld.load_drafter(tmp_path, llamagen(grid=5))


SEVEN_BILLION = {"num_hidden_layers": 32, "hidden_size": 4096}


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("models--leloy--Anole-7b-v0.1-hf/snapshots/abc", {}, ("anole", None)),
        ("models--Alpha-VLLM--Lumina-mGPT-7B-512/snapshots/c768d", {}, ("lumina", 32)),
        ("Lumina-mGPT-7B-768-Omni", {}, ("lumina", 48)),
        ("Lumina-mGPT-7B-1024", {"mask_image_logits": False}, ("lumina", 64)),
        ("tuned", {"_name_or_path": "leloy/Anole-7b-v0.1-hf"}, ("anole", None)),
        ("tuned", {"_name_or_path": "Alpha-VLLM/Lumina-mGPT-7B-512"}, "--grid 32"),
        ("tuned", {"mask_image_logits": False}, "--grid 48"),
        ("tuned", {}, "--family anole"),
        ("illuminated", {}, "--family anole"),
        ("Lumina-mGPT-7B-512", {"hidden_size": 32}, "--family lumina --grid 32"),
        ("Lumina-mGPT-7B-1024/checkpoint-512", {}, "--family lumina --grid 64"),
    ],
)
def test_a_chameleons_family_and_grid(name, config, expected, tmp_path_factory):
    folder = tmp_path_factory.mktemp("named") / name
    folder.mkdir(parents=True)
    config = SEVEN_BILLION | config
    if isinstance(expected, str):
        with pytest.raises(BadValue, match=f"probably {expected}$"):
            chameleon.settle(folder, config, None, None)
        assert chameleon.settle(folder, config, "lumina", 4) == ("lumina", 4)
    else:
        assert chameleon.settle(folder, config, None, None) == expected


@pytest.mark.parametrize("grid", [0, -4, 4.0, True, "4", (4,), (4, 4, 4), (4, None), 257, 10**10])
def test_a_bad_grid_is_refused_before_any_file_is_read(grid):
    with pytest.raises(BadValue, match="grid must be a positive integer|limit is 256"):
        ld.load_model("absent.pt", grid=grid)


def test_a_grid_that_a_file_records_has_the_same_limit(tmp_path):
    with pytest.raises(BadValue, match="limit is 256"):
        ld.load_model(hollow(tmp_path / "gpt.pt", B, args={"grid": 10**6}), heads=12)


def test_a_stored_runs_settings_are_taken_as_they_are():
    stored = {"grid": [8, 8], "heads": 2, "family": "LlamaGen", "dtype": "float32"}
    model = ld.load_model(demo.MODEL, **stored)
    assert (model.grid, model.weight_dtype) == (8, torch.float32)


def test_the_default_dtype_has_no_part():
    path = upstream.checkpoints("small") / "llamagen-t2i/hf"
    expected = ld.load_model(path)
    torch.set_default_dtype(torch.bfloat16)
    try:
        found = ld.load_model(path)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(found.rotary.rates, expected.rotary.rates)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_demo_is_built_in_unless_a_model_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()  # as `--out demo` leaves it
    model = ld.load_model("demo")
    assert (model.cfg_scale, model.image_size()) == (demo.CFG_SCALE, (32, 32))
    assert ld.load_drafter("demo", model).shape.width == model.shape.width
    save(llamagen(), tmp_path)
    (tmp_path / "gpt.pt").rename("demo/pytorch_model.bin")
    assert ld.load_model("demo", grid=4, heads=2).vocabulary == 12


def test_loading_imports_nothing_slow():
    script = "import sys, lantern_decode as ld; ld.load_drafter('demo', ld.load_model('demo'));"
    script += "print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    slow = {"torch._dynamo", "sympy", "transformers", "huggingface_hub", "ftfy", "bs4"}
    assert not slow & set(done.stdout.split())
