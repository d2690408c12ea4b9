import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import lantern_decode as ld
from lantern_decode.cli import methods
from lantern_decode.io import image_folder, images
from support.models import llamagen, save

LABELS = ["--label", 2, 0, 1, 1, 2]


@pytest.fixture
def command(tmp_path):
    return ["generate", *save(llamagen(), tmp_path), "--batch-size", 2]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_outputs_match_the_python_api(command, lantern, tmp_path):
    assert "5 new" in lantern(*command, *LABELS, "--seed", 7, "--out", tmp_path / "out")
    lines = (tmp_path / "out/results.jsonl").read_text().splitlines()
    expected = ld.Decoder(llamagen()).generate(LABELS[1:], seed=7)
    for record, result in zip(map(json.loads, lines), expected, strict=True):
        found = [record[key] for key in ("label", "seed", "tokens", "steps")]
        assert found == [result.prompt, result.seed, result.tokens, result.steps]
        with Image.open(tmp_path / "out" / record["file"]) as image:
            assert image.tobytes() == result.image.tobytes()


@pytest.mark.parametrize(
    "rule",
    [
        ["lantern", "--delta", 0.5],
        ["lantern++", "--ratio", 9],
        ["bounded", "--k", 5, "--delta", 0.9],
    ],
)
def test_rules_and_a_tree_of_ones_own(rule, command, lantern, tmp_path):
    drafting = ["--drafter", tmp_path / "drafter", "--draft", "static", "--tree", "[[0],[1],[0,0]]"]
    lantern(*command, *LABELS, *drafting, "--rule", *rule, "--out", tmp_path / "out")
    records = list(map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines()))
    assert sum(record["relaxed"] for record in records) > 0
    assert min(record["steps"] for record in records) >= 6  # at most 3 tokens a step


def test_resumes_after_a_kill(command, lantern, tmp_path):
    out = tmp_path / "out"
    lantern(*command, *LABELS, "--out", out)
    whole = contents(out)
    lines = whole["results.jsonl"].splitlines(keepends=True)
    (out / "results.jsonl").write_bytes(b"".join(lines[:3]) + lines[3][:40])
    (out / "00001.png").unlink()
    assert "3 new and 2 earlier" in lantern(*command, *LABELS, "--out", out, "--batch-size", 3)
    assert contents(out) == whole
    assert "0 new" in lantern(*command, *LABELS, "--out", out)


def test_nothing_is_overwritten(command, lantern, tmp_path):
    out = tmp_path / "out"
    lantern(*command, *LABELS, "--out", out)
    before = contents(out)
    assert "seed is 0 there and 1 here" in lantern(
        *command, *LABELS, "--seed", 1, "--out", out, fails=True
    )
    assert "prompts is" in lantern(*command, "--label", 1, "--out", out, fails=True)
    other = llamagen()
    other.output.weight[0, 0] += 1
    (tmp_path / "other").mkdir()
    flags = save(other, tmp_path / "other")
    assert "model is" in lantern("generate", *flags, *LABELS, "--out", out, fails=True)
    assert contents(out) == before
    (out / "run.json").unlink()
    assert "results.jsonl exists" in lantern(*command, *LABELS, "--out", out, fails=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label", 3], "label 3 is not between 0 and 2"),
        (["--prompt", "a cat"], "class label"),
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--label", 0, "--draft", "dynamic"], "needs a drafter"),
        (["--label", 0, "--rule", "lantern", "--delta", 2], "delta must be"),
        (["--label", 0, "--rule", "lantern", "--k", 12], "k must be below"),
        (["--label", 0, "--temperature", -1], "temperature"),
        (["--label", 0, "--tree", "[[1]]"], "gap"),
        (["--label", 0, "--model", "absent.pt"], "absent.pt does not exist"),
    ],
)
def test_one_line_before_any_work(flags, message, command, lantern, tmp_path):
    assert message in lantern(*command, *flags, "--out", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


def test_a_budget_without_its_rule_is_pointed_out(command, lantern, tmp_path):
    assert "no effect" in lantern(*command, "--label", 0, "--delta", 0.4, "--out", tmp_path / "out")


def test_two_ranks_share_the_prompts(command, lantern, torchrun, tmp_path):
    lantern(*command, *LABELS, "--out", tmp_path / "one")
    torchrun(*command, *LABELS, "--out", tmp_path / "two")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def records(folder):
    return list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("text", ["[(0,), (0, 0)]", "tree = [\n  [0, 0], [0],  # two\n]\n"])
def test_trees_as_medusa_and_eagle_write_them(text, tmp_path):
    (tmp_path / "tree.py").write_text(text)
    for given in (text, str(tmp_path / "tree.py")):
        assert sorted(map(list, methods.parse_tree(given))) == [[0], [0, 0]]
    with pytest.raises(ValueError, match="--tree"):
        methods.parse_tree("[print(1)]")


def test_a_count_of_every_class_as_an_npz(command, lantern, tmp_path):
    out = tmp_path / "out"
    assert "7/7 images, 00:00 left" in lantern(*command, "--count", 7, "--npz", "--out", out)
    assert [record["label"] for record in records(out)] == [0, 1, 2, 0, 1, 2, 0]
    array = np.load(out / "samples.npz")["arr_0"]
    assert array.dtype == np.uint8
    assert np.array_equal(array, [Image.open(out / record["file"]) for record in records(out)])
    assert "0 new" in lantern(*command, "--count", 7, "--npz-size", 5, "--out", out)
    assert np.load(out / "samples.npz")["arr_0"].shape == (7, 5, 5, 3)


def test_source_ids_and_an_encoding(command, lantern, tmp_path):
    rows = "image_id,label\n猫,2\n猫,1\n狗,0\n"
    (tmp_path / "p.csv").write_text(rows, "gbk")
    flags = ["--prompts", tmp_path / "p.csv", "--encoding", "GBK", "--count", 2]
    assert "warning" not in lantern(*command, *flags, "--out", tmp_path / "out")
    found = [(record["source_id"], record["label"]) for record in records(tmp_path / "out")]
    assert found == [("猫", 2), ("狗", 0)]


def test_neither_results_nor_the_npz_are_held_in_memory(tmp_path):
    count, tokens = 200, json.dumps(list(range(1000, 3000)))
    lines = [f'{{"index": {i}, "tokens": {tokens}}}\n' for i in range(count)]
    (tmp_path / "results.jsonl").write_text("".join(reversed(lines)))
    Image.new("RGB", (64, 64)).save(tmp_path / "00000.png")
    for index in range(1, count):
        (tmp_path / f"{index:05}.png").hardlink_to(tmp_path / "00000.png")
    tracemalloc.start()
    assert image_folder.tidy(tmp_path, count).all()
    image_folder.write_npz(tmp_path, count, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600_000  # each is 2.4 MB
    assert (tmp_path / "results.jsonl").read_text() == "".join(lines)


def test_pixels_that_are_not_numbers_are_refused():
    with pytest.raises(ValueError, match="NaN"):
        images.to_image(torch.full((3, 2, 2), torch.nan))
