"""Several images a prompt, and the folders that GenEval's and DPG-Bench's evaluators read."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import families
from support.commands import records
from support.models import llamagen, save

GENEVAL = [
    {"tag": "single_object", "include": [{"class": "bench", "count": 1}], "prompt": "2"},
    {"tag": "counting", "exclude": [{"class": "café", "count": 3}], "prompt": "0"},
]
DPG = {"9": 1, "partiprompts10": 2, "partiprompts7": 0}


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("geneval.jsonl").write_text("".join(json.dumps(line) + "\n" for line in GENEVAL))
    Path("dpg").mkdir()
    for name, label in DPG.items():
        Path(f"dpg/{name}.txt").write_text(str(label))
    return ["generate", *save(llamagen(), tmp_path), "--dtype", "float32", "--nodes", 4]


def contents(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in found}


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


@pytest.mark.parametrize(
    "flags",
    ["--label 2 0 --npz", "--prompts geneval.jsonl --layout geneval", "--prompts dpg --layout dpg"],
)
def test_raising_the_number_keeps_the_images(flags, command, lantern):
    command += [*flags.split(), "--per-prompt"]
    lantern(*command, 2, "--out", "raised")
    before = {x["file"]: Path("raised", x["file"]).stat().st_ino for x in records("raised")}
    assert f"{len(before)} new and {len(before)} earlier" in lantern(*command, 4, "--out", "raised")
    assert before == {file: Path("raised", file).stat().st_ino for file in before}
    lantern(*command, 4, "--out", "whole")
    assert contents("raised") == contents("whole")
    assert len({record["seed"] for record in records("whole")}) == 2 * len(before)
    assert "only be raised" in lantern(*command, 3, "--out", "raised", fails=True)
    assert "0 new" in lantern(*command[:-1], "--out", "raised")


def test_an_array_of_fewer_images_does_not_stay(command, lantern):
    lantern(*command, "--label", 1, "--npz", "--out", "out")
    lantern(*command, "--label", 1, "--per-prompt", 2, "--out", "out")
    assert not Path("out/samples.npz").exists()


def test_geneval_as_its_evaluator_walks_it(command, lantern):
    command += ["--prompts", "geneval.jsonl", "--layout", "geneval", "--out", "out"]
    lantern(*command)
    labels = {record["file"]: record["label"] for record in records("out")}
    folders = sorted(path for path in Path("out").iterdir() if path.name.isdigit())
    assert [folder.name for folder in folders] == ["00000", "00001"]
    for folder, line in zip(folders, GENEVAL, strict=True):
        assert json.loads((folder / "metadata.jsonl").read_text()) == line
        samples = sorted(x for x in (folder / "samples").iterdir() if re.match(r"\d+\.png", x.name))
        assert [x.name for x in samples] == ["0000.png", "0001.png", "0002.png", "0003.png"]
        assert {labels[x.relative_to("out").as_posix()] for x in samples} == {int(line["prompt"])}

    whole = contents("out")
    Path("out/00000/metadata.jsonl").unlink()
    Path("out/00001/samples/0002.png").unlink()
    assert "1 new and 7 earlier" in lantern(*command)
    assert contents("out") == whole


def test_dpg_as_its_evaluator_crops_it_from_two_processes(command, lantern, torchrun):
    # Only on a CPU do one process and two give the same bytes.
    command += ["--prompts", "dpg", "--layout", "dpg", "--npz", "--device", "cpu"]
    torchrun(*command, "--out", "out")
    assert {path.name.split(".")[0] for path in Path("out").glob("*.png")} == DPG.keys()
    for name, label in DPG.items():
        grid = pixels(f"out/{name}.png")
        samples = [record for record in records("out") if str(record["source_id"]) == name]
        crops = [grid[:8, :8], grid[:8, 8:], grid[8:, :8], grid[8:, 8:]]
        for crop, record in zip(crops, samples, strict=True):
            assert record["label"] == label
            assert np.array_equal(crop, pixels(Path("out", record["file"])))
    lantern(*command, "--out", "alone")
    assert contents("out") == contents("alone")
    Path("out/9.png").unlink()
    assert "0 new" in lantern(*command, "--out", "out")
    assert contents("out") == contents("alone")


def test_dpgs_table_repeats_a_prompt_for_each_question(command, lantern):
    Path("dpg.csv").write_text("item_id,text,proposition_id\nvrd1,2,1\nvrd1,2,2\nvrd2,0,1\n")
    lantern(*command, "--prompts", "dpg.csv", "--layout", "dpg", "--per-prompt", 1, "--out", "out")
    assert [record["source_id"] for record in records("out")] == ["vrd1", "vrd2"]
    assert np.array_equal(pixels("out/vrd2.png"), pixels("out/samples/00001.png"))


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("../escape,1", [], "cannot be an image's name"),
        ("a.b,1", [], "cannot be an image's name"),
        ("a,1\na,2", [], "two different prompts"),
        ("a,1\nA,1", [], "two different prompts"),
        ("a,1", ["--per-prompt", 5], "up to 4"),
    ],
)
def test_what_dpg_could_not_read(rows, flags, message, command, lantern, no_weights):
    Path("p.csv").write_text(f"id,label\n{rows}\n")
    no_weights()
    command += ["--prompts", "p.csv", "--layout", "dpg", "--out", "out"]
    assert message in lantern(*command, *flags, fails=True)


def test_oblong_images(lantern, tmp_path):
    families.save("emu3", tmp_path)
    (folder,) = {path.parent for path in tmp_path.rglob("model.safetensors")}
    command = ["generate", "--model", folder, "--prompt", "a fox", "--out", tmp_path / "out"]
    lantern(*command, "--grid", "2x4", "--npz")
    height, width, _ = pixels(tmp_path / "out/00000.png").shape
    assert width == 2 * height
    assert np.load(tmp_path / "out/samples.npz")["arr_0"].shape == (1, height, width, 3)
    assert "0 new" in lantern(*command)
    assert "grid is [2, 4] there" in lantern(*command, "--grid", "4x2", fails=True)
    assert "oblong" in lantern(*command, "--npz-size", 4, fails=True)
