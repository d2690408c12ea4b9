"""Folders that 0.2.0 wrote must finish under the command that began them, with its results."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lantern_decode.io import fingerprints, runs
from lantern_decode.models.janus import Janus
from lantern_decode.training import token_set
from support.stored import DATA, grey_levels_apart, lines, tokens_by_method

OLD = DATA / "format2/runs"
COMMANDS = json.loads((DATA / "format2/commands.json").read_text())
GENERATE = [name for name, command in COMMANDS.items() if command.startswith("generate")]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    for folder in ("format1", "format2"):
        shutil.copytree(DATA / folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def command(name):
    return [*COMMANDS[name].split(), "--out", f"runs/{name}"]


@pytest.mark.parametrize("name", GENERATE)
def test_generate_finishes_with_the_same_images(name, lantern):
    folder = Path("runs", name)
    results = folder / "results.jsonl"
    results.write_text(results.read_text().splitlines(keepends=True)[1])
    for missing in ("00000.png", "00002.png"):
        (folder / missing).unlink()
    assert "2 new and 1 earlier" in lantern(*command(name))
    for ours, theirs in zip(lines(results), lines(OLD / name / "results.jsonl"), strict=True):
        del theirs["steps"]  # it follows the size that `auto` takes
        assert {key: ours[key] for key in theirs} == theirs
        assert grey_levels_apart(folder / ours["file"], OLD / name / theirs["file"]) <= 1
    assert "0 new and 3 earlier" in lantern(*command(name))


@pytest.mark.parametrize("name", ["default", "bounded", "sweep", "from-samples"])
def test_another_run_leaves_the_folder_as_it_was(name, lantern):
    assert "cfg_scale" in lantern(*command(name), "--cfg", 2, fails=True)
    assert Path("runs", name, "run.json").read_bytes() == (OLD / name / "run.json").read_bytes()


def test_a_column_that_was_not_read_cannot_stop_the_run(lantern):
    prompts = [line["prompt"] for line in lines("runs/janus/results.jsonl")]
    Path("other.json").write_text(json.dumps([{"prompt": x, "seed": "random"} for x in prompts]))
    assert "0 new and 3 earlier" in lantern(*command("janus"), "--prompts", "other.json")


def test_a_sweep_keeps_its_rows_and_draws_the_missing_ones_as_before(lantern, no_charts):
    for pattern in ("none-exact-*", "recall-exact-*", "jacobi-bounded-*"):
        for path in Path("runs/sweep/rows").glob(pattern):
            path.unlink()
    lantern(*command("sweep"))
    assert tokens_by_method("runs/sweep") == tokens_by_method(OLD / "sweep")
    assert len(Path("runs/sweep/sweep.csv").read_text().splitlines()) == 1 + 6


@pytest.mark.parametrize("name", ["from-samples", "from-images"])
def test_training_ends_as_it_would_have(name, lantern):
    shard = Path(name, "tokens/000000.safetensors")
    Path("runs", shard).unlink()
    lantern(*command(name))
    assert torch.equal(load_file("runs" / shard)["tokens"], load_file(OLD / shard)["tokens"])
    expected = lines(f"{name}-finished.jsonl")
    for ours, theirs in zip(lines(f"runs/{name}/history.jsonl"), expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def amend(name, **changes):
    """Makes a frozen folder into one that 0.2.0 wrote for another command."""
    record = Path("runs", name, "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))


def test_a_folder_that_began_in_format_1_keeps_the_first_prompts(lantern):
    labels = [2, 1, 0] * 7 + [0, 1] * 10
    amend("from-samples", choice="first", prompts=runs.digest(labels[:20]))
    for _ in range(2):  # the second time, the folder is in today's format
        Path("runs/from-samples/tokens/000000.safetensors").unlink()
        lantern(*command("from-samples"), "--label", *labels)
        assert token_set.read(Path("runs/from-samples/tokens"), 20)[0] == labels[:20]
    assert "choice" not in Path("runs/from-samples/run.json").read_text()
    assert "prompts is" in lantern(*command("from-samples"), "--label", 1, fails=True)


def test_so_does_such_a_sweep(lantern, no_charts):
    amend("sweep", choice="first")  # its prompts, 0 1 2 0 1 2 0 1, are these labels' first eight
    for path in Path("runs/sweep/rows").glob("recall-exact-*"):
        path.unlink()
    lantern(*command("sweep"), "--label", *[0, 1, 2] * 6)
    assert tokens_by_method("runs/sweep") == tokens_by_method(OLD / "sweep")


def test_a_sweep_keeps_the_default_k_that_it_began_with(lantern, no_charts):
    whole = " ".join(command("sweep")).replace(" --k 5", "").split()
    lantern(*whole, "--draft", "jacobi", "--rule", "bounded")
    rows = [json.loads(path.read_text()) for path in Path("runs/sweep/rows").glob("jacobi*.json")]
    assert {row["method"]["k"] for row in rows} == {None, 5, 11}


def test_labels_that_would_be_refused_today_are_kept(lantern):
    shutil.rmtree("pictures/Coat")  # two named classes, for a model of three
    paths = sorted(Path("pictures").glob("*/*.png"))
    amend("from-images", images=runs.digest([fingerprints.of_files(paths), [0, 0, 1, 1]]))
    for _ in range(2):
        Path("runs/from-images/tokens/000000.safetensors").unlink()
        lantern(*command("from-images"))
        assert token_set.read(Path("runs/from-images/tokens"), 4)[0] == [0, 0, 1, 1]
    lantern(*command("from-images"), "--out", "fresh", fails=True)


def test_janus_reads_a_typed_prompt_unstripped_as_it_did(lantern, monkeypatch):
    texts = []
    text_ids = Janus.text_ids
    monkeypatch.setattr(Janus, "text_ids", lambda self, x: texts.append(x) or text_ids(self, x))
    amend("janus", prompts=runs.digest(["a red fox "]))
    Path("runs/janus/results.jsonl").write_text("")
    typed = ["generate", "--model", "janus", "--device", "cpu", "--prompt", "a red fox "]
    for folder, ending in (("runs/janus", "fox \n"), ("fresh", "fox\n")):
        lantern(*typed, "--out", folder)
        assert ending in texts[-1]


@pytest.mark.parametrize(
    ("name", "digest", "encoder"),
    [
        ("janus", "1a9dbe647318c4aa", None),
        ("anole", "e2ecf6eda9c32053", None),
        ("captions", "8af0293d63c43b36", "t5"),
    ],
)
def test_format_1_still_knows_the_models_that_read_captions(name, digest, encoder, lantern):
    """The digests are format 1's of these models, as 0.2.0's migration computes them."""
    amend(name, format=1, model=digest, text_encoder=encoder, top_k=0, top_p=1.0)
    assert "0 new and 3 earlier" in lantern(*command(name))


@pytest.mark.parametrize(
    ("name", "size", "flags"),
    [
        ("bounded", {"window": 0}, []),  # as "auto" often chose
        ("corrected", {"nodes": 1}, ["--nodes", 1]),
        ("own-rule", {"window": 0}, ["--nodes", 1]),
    ],
)
def test_a_relaxed_run_of_one_node_goes_on_as_the_plain_decoding_it_was(name, size, flags, lantern):
    amend(name, **size)
    Path("runs", name, "results.jsonl").unlink()
    given = " ".join(command(name)).replace(" --draft jacobi", "").split()
    assert "--rule has no effect" in lantern(*given, *flags)
    expected = [line["tokens"] for line in lines(OLD / "none/results.jsonl")]
    assert [line["tokens"] for line in lines(f"runs/{name}/results.jsonl")] == expected


def test_more_images_a_prompt_keep_those_that_are_there(lantern):
    assert "3 new and 3 earlier" in lantern(*command("none"), "--per-prompt", 2)
    assert lines("runs/none/results.jsonl")[:3] == lines(OLD / "none/results.jsonl")


def test_pickled_results_open():
    results = pickle.loads(Path("results.pickle").read_bytes())
    for result, line in zip(results, lines(OLD / "default/results.jsonl"), strict=False):
        assert (result.prompt, result.seed) == (line["label"], line["seed"])
        assert result.tokens == line["tokens"] and result.image.size == (8, 8)
        assert sum(result.accepted) == len(result.log_probs) == 16
