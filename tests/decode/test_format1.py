"""Folders that the first release wrote must resume, and give what it gave."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from support.commands import records, saved_model

OLD = Path(__file__).parents[1] / "data/format1"
MODEL = ["--model", "gpt.pt", "--vq", "vq.pt", "--grid", 4, "--heads", 2, "--device", "cpu"]
GENERATE = {
    "jacobi": [],
    "static": ["--drafter", "drafter", "--rule", "bounded", "--k", 5, "--delta", 0.5],
}
SWEEP = ["sweep", *MODEL, "--features", "dino", "--count", 8, "--out", "sweep", "--rule", "exact"]
TRAIN = ["train-drafter", *MODEL, "--samples", 20, "--lr", 0.02, "--epochs", 2, "--out", "training"]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    shutil.copytree(OLD, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def generate(name):
    return ["generate", *MODEL, "--label", 2, 0, 1, *GENERATE[name], "--out", name]


def table(folder):
    return list(csv.DictReader(Path(folder, "sweep.csv").read_text().splitlines()))


def halfway(tokens):
    """bool [H,W,3]: levels so near a half that a CPU's order of sums decides their rounding."""
    vq = saved_model(OLD, device="cpu").vq.double()
    pixels = vq.decode(torch.tensor(tokens).view(1, 4, 4))[0].permute(1, 2, 0)
    return (((pixels + 1) * 127.5 % 1 - 0.5).abs() < 1e-4).numpy()


@pytest.mark.parametrize("name", GENERATE)
def test_generate_resumes_with_its_draft_and_gives_the_same_images(name, lantern):
    results = Path(name, "results.jsonl")
    results.write_text(results.read_text().splitlines(keepends=True)[0])
    Path(name, "00002.png").unlink()
    printed = lantern(*generate(name))
    assert "2 new and 1 earlier" in printed and "did not record the dtype" in printed
    for ours, theirs in zip(records(name), records(OLD / name), strict=True):
        assert theirs.items() <= ours.items()
    with Image.open(f"{name}/00002.png") as ours, Image.open(OLD / name / "00002.png") as theirs:
        differences = np.asarray(ours, int) - np.asarray(theirs, int)
    assert (abs(differences) <= halfway(records(name)[2]["tokens"])).all()
    assert json.loads(Path(name, "run.json").read_text())["format"] == 3
    assert "warning" not in lantern(*generate(name))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--delta", 0.4], "budget is 0.5"), (["--cfg", 2], "cfg_scale"), (["--label", 1], "prompts")],
)
def test_another_run_leaves_it_as_it_was(flags, message, lantern):
    assert message in lantern(*generate("static"), *flags, fails=True)
    assert Path("static/run.json").read_bytes() == (OLD / "static/run.json").read_bytes()


def test_another_model_is_refused(lantern):
    saved = torch.load("gpt.pt")
    saved["model"]["output.weight"][0, 0] += 1
    torch.save(saved, "gpt.pt")
    for command in (generate("jacobi"), SWEEP, TRAIN):
        assert "model is" in lantern(*command, fails=True)


def test_a_sweep_keeps_its_rows_and_draws_the_missing_one_as_before(lantern, no_charts):
    Path("sweep/rows/static-exact.json").unlink()
    assert "another --drafter" in lantern(*SWEEP, "--draft", "jacobi", fails=True)
    lantern(*SWEEP, "--drafter", "drafter", "--draft", "static", "--window", 4)
    ours, theirs = table("sweep"), table(OLD / "sweep")
    for new, old in zip(ours[:2], theirs, strict=False):
        assert list(new.items())[: len(old)] == list(old.items())
    assert ours[1]["window"] == "4" and len(ours) == 3
    for key in ("tokens_a_step", "distance"):
        assert float(ours[2][key]) == pytest.approx(float(theirs[2][key]), rel=1e-3)

    # Other features: plain decoding is drawn again, and the row outside the grid has no tokens.
    lantern(*SWEEP, "--drafter", "drafter", "--draft", "static", "--feature-size", 4)
    assert [bool(row["distance"]) for row in table("sweep")] == [True, False, True]


def test_training_ends_as_it_would_have(lantern):
    shard = Path("training/tokens/000000.safetensors")
    shard.unlink()
    Path("training/history.jsonl").unlink()
    assert "2/4" in lantern(*TRAIN)
    assert torch.equal(load_file(shard)["tokens"], load_file(OLD / shard)["tokens"])
    last = json.loads(Path("training/history.jsonl").read_text().splitlines()[1])
    assert last == pytest.approx({"epoch": 2, "loss": 0.5533334, "top3": 0.4}, rel=1e-4)
    assert "0.400" in lantern(*TRAIN)


def test_training_on_images_keeps_the_labels_that_it_began_with(lantern):
    for shade, name in enumerate(["1", "2", "unsorted"]):
        Path("images", name).mkdir(parents=True)
        Image.new("L", (8, 8), 100 * shade).save(f"images/{name}/a.png")
    command = ["train-drafter", *MODEL, "--images", "images", "--epochs", 1, "--out"]
    assert "not all numbers" in lantern(*command, "fresh", fails=True)
    assert "what the images hold" in lantern(*command, "from-images")
    assert "warning" not in lantern(*command, "from-images")


def test_a_flag_that_it_never_knew_is_a_difference(lantern):
    assert "layout is not set there" in lantern(*generate("jacobi"), "--layout", "dpg", fails=True)


def test_a_recorded_tree_is_compared_by_its_paths(lantern):
    record = Path("static/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"tree": [[1], [0], [0, 0]]}))
    assert "tree is" in lantern(*generate("static"), "--tree", "[[0],[1]]", fails=True)
    assert "3 earlier" in lantern(*generate("static"), "--tree", "[[1],[0],[0,0]]")
