"""Folders that 0.3.0 wrote must finish under the command that began them, with its results."""

import json
import shutil
from pathlib import Path

import pytest

from support.stored import DATA, grey_levels_apart, lines, tokens_by_method

OLD = DATA / "format3/runs"
COMMANDS = json.loads((DATA / "format3/commands.json").read_text())
GENERATE = [name for name, command in COMMANDS.items() if command.startswith("generate")]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    for folder in ("format1", "format2"):
        others = shutil.ignore_patterns("runs")
        shutil.copytree(DATA / folder, tmp_path, ignore=others, dirs_exist_ok=True)
    shutil.copytree(DATA / "format3", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def command(name):
    return [*COMMANDS[name].split(), "--out", f"runs/{name}"]


@pytest.mark.parametrize("name", GENERATE)
def test_generate_finishes_with_the_same_images(name, lantern):
    folder = Path("runs", name)
    expected = lines(OLD / name / "results.jsonl")
    (folder / "results.jsonl").write_text(json.dumps(expected[0]) + "\n")
    for line in expected[1:]:
        (folder / line["file"]).unlink()
    assert f"{len(expected) - 1} new and 1 earlier" in lantern(*command(name))
    for ours, theirs in zip(lines(folder / "results.jsonl"), expected, strict=True):
        del theirs["steps"]  # it follows the size that `auto` takes
        assert {key: ours[key] for key in theirs} == theirs
    for picture in (OLD / name).rglob("*.png"):
        assert grey_levels_apart(folder / picture.relative_to(OLD / name), picture) <= 1


def test_a_sweep_keeps_its_rows_and_draws_the_missing_ones_as_before(lantern, no_charts):
    missing = list(Path("runs/sweep/rows").glob("jacobi*"))
    for path in missing:
        path.unlink()
    lantern(*command("sweep"))
    assert missing and tokens_by_method("runs/sweep") == tokens_by_method(OLD / "sweep")


def test_training_ends_as_it_would_have(lantern):
    lantern(*command("training"))
    expected = lines("training-finished.jsonl")
    for ours, theirs in zip(lines("runs/training/history.jsonl"), expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
