import json
import resource

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import lantern_decode as ld
from lantern_decode.engine import memory
from lantern_decode.io import checkpoints
from lantern_decode.training import token_set, trainer
from support.commands import saved_model
from support.faulty import overflowing
from support.models import drafter_for, llamagen, save


@pytest.fixture
def command(tmp_path):
    return ["train-drafter", *save(llamagen(), tmp_path), "--lr", 0.02, "--epochs", 3]


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


def contents(path):
    """A safetensors file lists its metadata in any order, so equal files can differ in bytes."""
    tensors = {name: tensor.tolist() for name, tensor in load_file(path).items()}
    return tensors, checkpoints.read_metadata(path)


def write_images(folder, names):
    rng = np.random.default_rng(0)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(10, 13), dtype=np.uint8)).save(folder / name)


def test_a_trained_drafter_saves_steps(command, lantern, tmp_path):
    # Without guidance, which would multiply the drafter's small errors, and the spread over seeds.
    lantern(*command, "--samples", 400, "--cfg", 1, "--out", tmp_path / "out")
    model = llamagen()

    def steps(drafter):
        decoder = ld.Decoder(model, drafter, cfg_scale=1, tree=[[0], [0, 0], [0, 0, 0]])
        return sum(result.steps for result in decoder.generate([0, 1] * 20, batch_size=40))

    untrained = steps(drafter_for(model))
    trained = steps(ld.load_drafter(tmp_path / "out", model))
    assert trained < 1.15 * 40 * 5 < untrained  # with every draft accepted, an image takes 5 steps
    assert history(tmp_path / "out")[-1]["top3"] > 0.9


def test_resuming_repeats_the_uninterrupted_run(command, lantern, tmp_path, monkeypatch):
    command += ["--samples", 140, "--save-seconds", 0]
    lantern(*command, "--out", tmp_path / "whole")
    step = trainer.Trainer._train_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            trainer.Trainer,
            "_train_step",
            lambda self, n: 1 / 0 if self.step == 13 else step(self, n),
        )
        lantern(*command, "--out", tmp_path / "cut")
    (tmp_path / "cut/tokens/000001.safetensors").unlink()
    assert "13/27" in lantern(*command, "--out", tmp_path / "cut")
    assert history(tmp_path / "cut") == history(tmp_path / "whole")
    assert contents(tmp_path / "cut/model.safetensors") == contents(
        tmp_path / "whole/model.safetensors"
    )
    assert "lr is" in lantern(*command, "--lr", 1, "--out", tmp_path / "cut", fails=True)


def test_the_best_epoch_is_kept(command, lantern, tmp_path, monkeypatch):
    scores, weights = iter([0.2, 0.9, 0.5]), []

    def top3(self):
        weights.append(self.network.fc.bias.detach().to("cpu", copy=True))
        return next(scores)

    monkeypatch.setattr(trainer.Trainer, "_top3", top3)
    lantern(*command, "--samples", 20, "--out", tmp_path / "out")
    kept = load_file(tmp_path / "out/model.safetensors")["fc.bias"]
    assert [torch.equal(kept, weight.to(kept.dtype)) for weight in weights] == [False, True, False]


def test_an_unreadable_image_is_named_and_skipped(command, lantern, tmp_path):
    write_images(tmp_path / "data", ["0/a.png", "0/b.JPG", "1/deep/c.png", "1/.hidden.png"])
    (tmp_path / "data/1/broken.png").write_bytes(b"not an image")
    assert "broken.png" in lantern(
        *command, "--images", tmp_path / "data", "--out", tmp_path / "out"
    )
    prompts, tokens = token_set.read(tmp_path / "out/tokens", 4)
    assert (prompts, tokens.shape) == ([0, 0, 1], (3, 16))


def test_two_processes(command, torchrun, tmp_path):
    torchrun(*command, "--samples", 270, "--batch-size", 8, "--out", tmp_path / "out")
    assert history(tmp_path / "out")[-1]["top3"] > 0.85
    assert torch.load(tmp_path / "out/resume.pt")["step"] == 3 * 256 // 16


def test_other_images_under_the_same_names_are_refused(command, lantern, failing, tmp_path):
    write_images(tmp_path / "data", ["0/a.png", "1/b.png"])
    command += ["--epochs", 1, "--out", tmp_path / "out", "--images"]
    lantern(*command, tmp_path / "data")
    (tmp_path / "data/0/a.png").rename(tmp_path / "data/0/renamed.png")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    lantern(*command, moved)
    Image.new("L", (10, 13)).save(moved / "1/b.png")
    assert "images is" in failing(*command, moved)


@pytest.mark.parametrize("scores", [(0.1, 0.2, 0.3), (0.1, 0.9, 0.3)])
def test_a_lost_drafter_is_restored_or_reported(scores, command, lantern, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "_top3", lambda self: scores[len(self.history)])
    command += ["--samples", 4, "--out", tmp_path / "out"]
    lantern(*command)
    path = tmp_path / "out/model.safetensors"
    whole = contents(path)
    for damage in (lambda: path.write_bytes(path.read_bytes()[:-9]), path.unlink):
        damage()
        if max(scores) == scores[-1]:
            assert "restored" in lantern(*command)
        else:
            assert "delete" in lantern(*command, fails=True)
            (tmp_path / "out/resume.pt").unlink()
            lantern(*command)
        assert contents(path) == whole


def test_tokens_outlive_a_recipe_that_diverged(command, lantern, failing, tmp_path):
    command += ["--samples", 4, "--batch-size", 1, "--out", tmp_path / "out"]
    assert "diverged" in failing(*command, "--lr", 1e30)
    assert "seed is" in lantern(*command, "--seed", 1, fails=True)
    assert "tokens" not in lantern(*command).replace(str(tmp_path), "")


def test_a_full_disk_is_one_line(command, failing, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # resume.pt is twice that
    try:
        printed = failing(*command, "--samples", 4, "--out", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in printed and "resume.pt'" in printed
    assert not list(tmp_path.glob("out/.*.partial"))


def test_samples_that_fault_are_left_out(failing, tmp_path):
    flags = [*save(overflowing(), tmp_path), "--dtype", "float16", "--samples", 6, "--epochs", 1]
    assert "without 2 failed samples" in failing("train-drafter", *flags, "--out", tmp_path / "out")
    assert token_set.read(tmp_path / "out/tokens", 6)[0] == [0, 2, 0, 2]


def test_a_few_samples_cover_the_classes_evenly(lantern, tmp_path):
    flags = [*save(llamagen(labels=10), tmp_path), "--samples", 5, "--epochs", 1]
    lantern("train-drafter", *flags, "--out", tmp_path / "out")
    assert token_set.read(tmp_path / "out/tokens", 5)[0] == [0, 2, 4, 6, 8]


def test_the_advice_after_damage_or_divergence_works(command, lantern, failing, tmp_path):
    out = tmp_path / "out"
    command += ["--samples", 8, "--batch-size", 2, "--save-seconds", 0, "--out", out]
    assert "but run.json and tokens" in failing(*command, "--lr", 1e30)
    (out / "resume.pt").unlink()
    shard = out / "tokens/000000.safetensors"
    whole = contents(shard)
    shard.write_bytes(shard.read_bytes()[:20])
    assert "000000.safetensors is damaged; delete it" in failing(*command)
    shard.unlink()
    lantern(*command)
    assert contents(shard) == whole


def test_the_models_folder_is_refused_and_left_alone(
    command, lantern, no_weights, tmp_path, monkeypatch
):
    before = sorted(tmp_path.iterdir())
    no_weights()
    out = tmp_path / "drafter/.."
    assert "another --out" in lantern(*command, "--samples", 4, "--out", out, fails=True)
    assert sorted(tmp_path.iterdir()) == before
    monkeypatch.chdir(tmp_path)  # a folder of weights named demo would take the built-in's name
    named = ["train-drafter", "--model", "demo", "--samples", 4, "--out", "demo"]
    assert "another --out" in lantern(*named, fails=True)


def test_sampling_has_a_batch_of_its_own(command, lantern, tmp_path, monkeypatch):
    sizes = []
    stream = ld.Decoder.stream

    def watched(self, requests, *, batch_size):
        sizes.append(batch_size)
        return stream(self, requests, batch_size=batch_size)

    monkeypatch.setattr(ld.Decoder, "stream", watched)
    command += ["--samples", 4, "--epochs", 1, "--batch-size", 2]
    lantern(*command, "--out", tmp_path / "roomy")
    lantern(*command, "--out", tmp_path / "given", "--sample-batch-size", 3)
    monkeypatch.setattr(memory, "total_memory", lambda device: 0)
    lantern(*command, "--out", tmp_path / "tight")
    assert sizes == [64, 3, 1]


def test_a_batch_in_several_passes_has_the_same_gradient(tmp_path):
    save(llamagen(), tmp_path)
    model = saved_model(tmp_path, dtype=torch.float32)
    tokens = torch.randint(12, (9, 16))
    whole = trainer.Trainer(model, [0, 1, 2] * 3, tokens, trainer.Recipe(noise=0), 0, tmp_path)
    found = []
    for whole.pass_size in (8, 3):
        loss = whole._backward(whole.network, torch.arange(8))
        found.append([loss, *(weight.grad.clone() for weight in whole.weights)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)
