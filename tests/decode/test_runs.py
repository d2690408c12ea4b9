"""What identifies a run, and how errors reach the user."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lantern_decode import method
from lantern_decode.cli.main import main
from lantern_decode.io import fingerprints, runs
from lantern_decode.jobs import generation
from lantern_decode.jobs.run_folder import RunFolder
from support import families
from support.commands import records
from support.models import llamagen, save


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["generate", *save(llamagen(), tmp_path), "--label", 1, 0, "--out", "out"]


def recorded():
    return json.loads(Path("out/run.json").read_text())


STATIC = "--drafter drafter --draft static --tree"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--draft none", "--draft none --drafter drafter"),
        ("--draft jacobi", "--draft jacobi --window 32 --delta 0.3 --k 4 --drafter drafter"),
        ("--draft none", "--nodes 1 --batch-size 1"),
        ("--window 7", "--draft jacobi --nodes 8"),
        ("--drafter drafter --draft dynamic", "--drafter drafter --nodes 59 --depth 5 --beam 10"),
        ("--top-k 0", "--top-k 12 --batch-size 1"),
        ("--temperature 0", "--temperature 0 --top-k 3 --top-p 0.5"),
        (f"{STATIC} [[0],[1],[0,0]]", f"{STATIC} [(0,0),(1,),(0,)]"),
    ],
)
def test_a_setting_without_effect_does_not_count(first, second, command, lantern):
    lantern(*command, *first.split())
    assert "0 new and 2 earlier" in lantern(*command, *second.split())


def test_under_recall_the_size_counts_only_where_it_can_show(command, lantern, monkeypatch):
    bigger = ["--nodes", 8, "--drafter", "drafter"]
    for module in (generation, method):
        monkeypatch.setattr(module, "batch_shows", lambda model: shows)
    shows = False
    lantern(*command, "--nodes", 1)
    assert "0 new" in lantern(*command, *bigger)
    assert (recorded()["nodes"], recorded()["batch_size"]) == ("auto", None)

    shows = True
    shutil.rmtree("out")
    lantern(*command, "--batch-size", 1)
    began = recorded()
    assert began["nodes"] > 1 and began["batch_size"] == 1
    assert "0 new" in lantern(*command) and recorded() == began
    assert "nodes is" in lantern(*command, "--nodes", 3, fails=True)


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--dtype float16", "dtype"),
        ("--window 3", "window"),
        ("--top-p 0.5", "top_p"),
        ("--rule bounded", "rule"),
        ("--draft none", "draft"),
    ],
)
def test_a_setting_with_an_effect_does(flags, key, command, lantern, no_weights):
    lantern(*command, "--draft", "jacobi")
    no_weights()
    assert f"run: {key} is" in lantern(*command, *flags.split(), fails=True)


@pytest.mark.parametrize(("file", "key"), [("gpt.pt", "model"), ("vq.pt", "vq")])
def test_weights_count_by_their_exact_values_and_places(file, key, command, lantern):
    lantern(*command)
    weights = torch.load(file)["model"]
    save_file({name: x.clone() for name, x in reversed(weights.items())}, "moved.safetensors")
    assert "0 new" in lantern(*command, f"--{key}", "moved.safetensors")
    name = next(name for name, x in weights.items() if x.ndim == 2)
    for changed in (weights[name].flip(0), weights[name] * (1 + 1e-6)):
        torch.save({"model": weights | {name: changed}}, file)
        assert f"run: {key} is" in lantern(*command, fails=True)


def test_a_head_and_a_config_count(tmp_path):
    families.save("anole", tmp_path)
    (folder,) = {path.parent for path in tmp_path.rglob("model.safetensors")}
    found = {fingerprints.of_checkpoint(folder)}
    config = json.loads((folder / "config.json").read_text())
    for change in ({"transformers_version": "9"}, {"rms_norm_eps": 0.1}):
        (folder / "config.json").write_text(json.dumps(config | change))
        found.add(fingerprints.of_checkpoint(folder))
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"] *= 2
    save_file(weights, folder / "model.safetensors")
    assert len(found) == 2 and fingerprints.of_checkpoint(folder) not in found


def test_a_run_goes_on_with_what_it_recorded(command, lantern):
    drafting = ["--drafter", "drafter", "--rule", "bounded"]
    lantern(*command, *drafting, "--draft", "dynamic", "--nodes", 5, "--k", 7, "--dtype", "float16")
    whole = records("out")
    Path("out/00001.png").unlink()
    bare = ["generate", "--model", "gpt.pt", "--vq", "vq.pt", "--label", 1, 0, "--out", "out"]
    assert "1 new" in lantern(*bare, *drafting)
    assert records("out") == whole


def test_a_run_that_wrote_nothing_starts_again(command, lantern, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(generation, "_draw", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert "out of memory" in lantern(*command, fails=True)
    assert "2 new" in lantern(*command, "--seed", 5)


def test_but_not_while_it_is_running(command, lantern, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1"), patch.setenv("WORLD_SIZE", "2")
        other = {"family": "LlamaGen", "draft": "none", "rule": "exact"}
        running = RunFolder("out", "generate", []).claim(other)
        running.__enter__()
    assert "different run" in lantern(*command, fails=True)
    running.__exit__(None, None, None)
    assert "2 new" in lantern(*command)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data + b"\0" * 99,
        lambda data: data[:30] + b"\0" * 99 + data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
    ],
)
def test_what_crashes_and_editors_leave_is_cleared(damage, command, lantern, tmp_path):
    command += ["--nodes", 4]  # under auto the numbers of steps would vary
    lantern(*command)
    shutil.copytree("out", "clean")
    results = tmp_path / "out/results.jsonl"
    results.write_bytes(damage(results.read_bytes()))
    (tmp_path / "out/.00001.png.77.partial").touch(), (tmp_path / "out/.rank-3").touch()
    (tmp_path / "out/00000.png").write_bytes(b"")
    assert "1 new and 1 earlier" in lantern(*command)
    out, clean = (
        {p.name: p.read_bytes() for p in tmp_path.glob(f"{x}/*")} for x in ("out", "clean")
    )
    assert out == clean


def test_someone_elses_line_is_never_dropped(command, lantern, tmp_path):
    lantern(*command)
    with (tmp_path / "out/results.jsonl").open("a") as file:
        file.write("my note\n")
    assert "line 3" in lantern(*command, fails=True)


@pytest.mark.parametrize("variable", ["RANK", "WORLD_SIZE"])
def test_a_stray_variable_leaves_one_process(variable, command, lantern, monkeypatch):
    monkeypatch.setenv(variable, "2")
    assert "2 new" in lantern(*command)


@pytest.mark.parametrize("bug", [lambda *_: int("x"), lambda *_: json.loads("{"), runs.digest])
def test_a_bug_keeps_its_traceback(bug, command, monkeypatch):
    monkeypatch.setattr(generation, "_draw", bug)
    with pytest.raises((ValueError, TypeError)):
        main(list(map(str, command)))


def test_so_does_a_slip_inside_our_own_code(command, monkeypatch):
    monkeypatch.setattr(runs, "rank_and_size", lambda: (0, 1, 2))
    with pytest.raises(ValueError, match="too many values"):
        main(list(map(str, command)))


@pytest.mark.parametrize("first", ["", "--draft none"])
def test_a_relaxed_rule_never_goes_on_with_an_exact_run(first, command, lantern, failing):
    lantern(*command, "--nodes", 1, *first.split())
    assert "rule is exact there" in failing(*command, "--rule", "bounded", "--nodes", 4)


def test_another_commands_folder_is_never_taken(command, lantern, tmp_path):
    train = ["train-drafter", *command[1:], "--samples", 2, "--epochs", 1]
    for first, second in ((command, train), (train, command)):
        lantern(*first)
        before = (tmp_path / "out/run.json").read_bytes()
        assert f"command is {first[0]} there" in lantern(*second, fails=True)
        assert (tmp_path / "out/run.json").read_bytes() == before
        shutil.rmtree("out")


@pytest.mark.parametrize("key", ["family", "draft", "rule", "batch_size", "per_prompt"])
def test_a_damaged_record_is_refused_by_its_key(key, command, lantern):
    lantern(*command)
    Path("out/run.json").write_text(json.dumps(recorded() | {key: ["edited"]}))
    assert f"has no valid {key}" in lantern(*command, fails=True)
    assert len(records(Path("out"))) == 2
