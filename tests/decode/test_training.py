import json
import resource
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import lantern_decode as ld
from lantern_decode.training import token_set, trainer
from lantern_decode.training.labelling import label_images
from support.faulty import overflowing
from support.models import drafter_for, llamagen, save


@pytest.fixture
def command(tmp_path):
    return ["train-drafter", *save(llamagen(), tmp_path), "--lr", 0.02, "--epochs", 3]


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


def write_images(folder, names):
    rng = np.random.default_rng(0)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(10, 13), dtype=np.uint8)).save(folder / name)


def test_a_trained_drafter_saves_steps(command, lantern, tmp_path):
    lantern(*command, "--samples", 400, "--out", tmp_path / "out")
    model = llamagen()
    untrained, trained = (
        sum(
            r.steps
            for r in ld.Decoder(model, d, tree=[[0], [0, 0], [0, 0, 0]]).generate(
                [0, 1] * 20, batch_size=40
            )
        )
        for d in (drafter_for(model), ld.load_drafter(tmp_path / "out", model))
    )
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
    for name in ("model.safetensors", "history.jsonl"):
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert "lr is" in lantern(*command, "--lr", 1, "--out", tmp_path / "cut", fails=True)


def test_the_best_epoch_is_kept(command, lantern, tmp_path, monkeypatch):
    scores, weights = iter([0.2, 0.9, 0.5]), []

    def top3(self):
        weights.append(self.network.fc.bias.detach().half())
        return next(scores)

    monkeypatch.setattr(trainer.Trainer, "_top3", top3)
    lantern(*command, "--samples", 20, "--out", tmp_path / "out")
    kept = load_file(tmp_path / "out/model.safetensors")["fc.bias"]
    assert [torch.equal(kept, weight) for weight in weights] == [False, True, False]


def test_an_unreadable_image_is_named_and_skipped(command, lantern, tmp_path):
    write_images(
        tmp_path / "data", ["cats/a.png", "cats/b.JPG", "dogs/deep/c.png", "dogs/.hidden.png"]
    )
    (tmp_path / "data/dogs/broken.png").write_bytes(b"not an image")
    assert "broken.png" in lantern(
        *command, "--images", tmp_path / "data", "--out", tmp_path / "out"
    )
    prompts, tokens = token_set.read(tmp_path / "out/tokens", 4)
    assert (prompts, tokens.shape) == ([0, 0, 1], (3, 16))


def test_ways_to_label(tmp_path):
    def labels(model):
        return [prompt for _, prompt in label_images(tmp_path, model)]

    write_images(tmp_path, ["2/a.png", "2/b.png"])
    classes, captions = llamagen(), llamagen(caption=(4, 4))
    captions.captions = SimpleNamespace(load=lambda: None)  # no caption is encoded here
    assert labels(classes) == [2, 2]
    (tmp_path / "2/a.txt").write_text("one\r\n", "utf-8-sig")
    with pytest.raises(ValueError, match="b.png has no caption"):
        labels(captions)
    (tmp_path / "2/b.txt").write_text("two")
    assert labels(captions) == ["one", "two"]
    (tmp_path / "metadata.csv").write_text("file_name;text;label\n2/b.png;x;1\n\n2/a.png;y;7\n")
    assert labels(captions) == ["y", "x"]
    with pytest.raises(ValueError, match="a.png: label 7"):
        labels(classes)


def test_stated_labels_outrank_the_order_of_folders(tmp_path):
    for folder, label in (("monday", "0"), ("friday", "2")):
        write_images(tmp_path, [f"{folder}/a.png"])
        (tmp_path / folder / "a.txt").write_text(label)
    assert [label for _, label in label_images(tmp_path, llamagen())] == [2, 0]


def test_two_processes(command, torchrun, tmp_path):
    torchrun(*command, "--samples", 270, "--batch-size", 8, "--out", tmp_path / "out")
    assert history(tmp_path / "out")[-1]["top3"] > 0.85
    assert torch.load(tmp_path / "out/resume.pt")["step"] == 3 * 256 // 16


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train/3 train/7 val/3 val/7", [3, 7, 3, 7]),
        ("data/train/3 data/train/7", [3, 7]),
        ("Train/cat Train/dog val2017/dog", [0, 1, 1]),
        ("n0144/images n0216/images", [0, 1]),
        ("3/indoors 3/outdoors 7/indoors", [3, 3, 7]),
        ("0_cat 1_dog", [0, 1]),
        ("bus car train", [0, 1, 2]),
        ("val/bus val/car val/train", [0, 1, 2]),
        ("0/2023 1/2024", [0, 1]),
        ("train unsorted", "has no label"),
        ("3 7 unsorted", "not all numbers"),
        ("3_cat 7_dog", "3_cat would be class 0"),
        ("train val", "has no label"),
        ("0/3 1/3", "could be the class"),
        ("monday/cat monday/dog friday/cat", "could be the class"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*named classes")
def test_folders_give_the_right_labels_or_none(folders, expected, tmp_path, capsys):
    write_images(tmp_path, [f"{folder}/a.png" for folder in folders.split()])
    model = llamagen(labels=2 if folders.startswith("n0") else 10)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            label_images(tmp_path, model)
    else:
        assert [label for _, label in label_images(tmp_path, model)] == expected
        assert f" is {expected[-1]}\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("bus train", [0, 1]),
        ("class_1 class_2", [0, 1]),
        ("bag/indoor bag/outdoor coat/indoor hat/outdoor", [0, 0, 1, 2]),
    ],
)
def test_a_folder_for_each_of_the_models_classes_settles_a_doubt(folders, expected, tmp_path):
    write_images(tmp_path, [f"{folder}/a.png" for folder in folders.split()])
    found = label_images(tmp_path, llamagen(labels=max(expected) + 1))
    assert [label for _, label in found] == expected


def test_other_images_under_the_same_names_are_refused(command, lantern, failing, tmp_path):
    write_images(tmp_path / "data", ["cats/a.png", "dogs/b.png"])
    command += ["--epochs", 1, "--out", tmp_path / "out", "--images"]
    assert "2 named classes and the model has 3" in lantern(*command, tmp_path / "data")
    (tmp_path / "data/cats/a.png").rename(tmp_path / "data/cats/renamed.png")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    lantern(*command, moved)
    Image.new("L", (10, 13)).save(moved / "dogs/b.png")
    assert "images is" in failing(*command, moved)


@pytest.mark.parametrize("scores", [(0.1, 0.2, 0.3), (0.1, 0.9, 0.3)])
def test_a_lost_drafter_is_restored_or_reported(scores, command, lantern, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "_top3", lambda self: scores[len(self.history)])
    command += ["--samples", 4, "--out", tmp_path / "out"]
    lantern(*command)
    path = tmp_path / "out/model.safetensors"
    whole = path.read_bytes()
    for damage in (lambda: path.write_bytes(whole[:-9]), path.unlink):
        damage()
        if max(scores) == scores[-1]:
            assert "restored" in lantern(*command)
        else:
            assert "delete" in lantern(*command, fails=True)
            (tmp_path / "out/resume.pt").unlink()
            lantern(*command)
        assert path.read_bytes() == whole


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
    whole = shard.read_bytes()
    shard.write_bytes(whole[:20])
    assert "000000.safetensors is damaged; delete it" in failing(*command)
    shard.unlink()
    lantern(*command)
    assert shard.read_bytes() == whole
