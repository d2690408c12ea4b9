import json
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lantern_decode as ld
from lantern_decode.cli import methods
from lantern_decode.io import checkpoints, image_folder, images
from support.faulty import overflowing
from support.models import llamagen, save

EXAMPLES = Path(__file__).parents[2] / "python/examples"
LABELS = ["--label", 2, 0, 1, 1, 2]


@pytest.fixture
def command(tmp_path):
    return ["generate", *save(llamagen(), tmp_path), "--batch-size", 2]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_outputs_match_the_python_api(command, lantern, tmp_path):
    assert "5 new" in lantern(
        *command, *LABELS, "--seed", 7, "--nodes", 4, "--out", tmp_path / "out"
    )
    lines = (tmp_path / "out/results.jsonl").read_text().splitlines()
    expected = ld.Decoder(llamagen(), nodes=4).generate(LABELS[1:], seed=7)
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
    command += ["--nodes", 4]  # auto would give the same images in other numbers of steps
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
        (["--label", 0, "--draft", "recall", "--rule", "bounded"], "corrected"),
        (["--label", 0, "--nodes", 257], "nodes"),
        (["--label", 0, "--negative-prompt", "blur"], "negative"),
        (["--label", 0, "--rule", "absent.py:mine"], "absent.py does not exist"),
        (["--label", 0, "--rule", "os:system"], "file.py:name"),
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
    command += ["--drafter", tmp_path / "drafter", "--draft", "corrected", "--npz"]
    torchrun(*command, *LABELS, "--out", tmp_path / "two")
    agreed = json.loads((tmp_path / "two/run.json").read_text())["nodes"]
    lantern(*command, *LABELS, "--nodes", agreed, "--out", tmp_path / "one")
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
    Image.new("RGB", (64, 64)).save(tmp_path / "00000.png")
    for index in range(1, count):
        (tmp_path / f"{index:05}.png").hardlink_to(tmp_path / "00000.png")
    peaks = []
    for _ in range(2):  # once, Python may import a module or enlarge its table of names
        (tmp_path / "results.jsonl").write_text("".join(reversed(lines)))
        tracemalloc.start()
        assert image_folder.tidy(tmp_path, count).all()
        image_folder.write_npz(tmp_path, count, 64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 600_000  # each is 2.4 MB
    assert (tmp_path / "results.jsonl").read_text() == "".join(lines)


def test_pixels_that_are_not_numbers_are_refused():
    with pytest.raises(ValueError, match="NaN"):
        images.to_image(torch.full((3, 2, 2), torch.nan))


def test_the_default_draws_plain_samplings_images_and_says_its_size(command, lantern, tmp_path):
    assert "--nodes auto chose" in lantern(*command, *LABELS, "--out", tmp_path / "auto")
    lantern(*command, *LABELS, "--nodes", 1, "--out", tmp_path / "plain")
    drafting = ["--nodes", 8, "--drafter", tmp_path / "drafter"]
    lantern(*command, *LABELS, *drafting, "--out", tmp_path / "eight")
    auto, plain, eight = (records(tmp_path / name) for name in ("auto", "plain", "eight"))
    assert (
        [r["tokens"] for r in auto] == [r["tokens"] for r in plain] == [r["tokens"] for r in eight]
    )
    assert {r["steps"] for r in plain} == {16} and min(r["steps"] for r in eight) < 16


def test_a_faulted_image_is_reported_and_the_others_finish(failing, tmp_path):
    flags = [*save(overflowing(), tmp_path), *LABELS, "--npz", "--dtype", "float16"]
    printed = failing("generate", *flags, "--batch-size", 2, "--out", tmp_path / "out")
    assert "image 2 failed" in printed and "image 3 failed" in printed
    assert [record["index"] for record in records(tmp_path / "out")] == [0, 1, 4]
    assert not (tmp_path / "out/samples.npz").exists()


def test_a_negative_prompt(hub, lantern, failing, tmp_path):
    flags = [*save(llamagen(caption=(8, 512)), tmp_path), "--prompt", "a fox", "--nodes", 1]
    flags += ["--text-encoder", hub("google/flan-t5-small"), "--out", tmp_path / "out"]
    lantern("generate", *flags, "--negative-prompt", "blur")
    model = ld.load_model(tmp_path / "gpt.pt", grid=4, heads=2, text_encoder="google/flan-t5-small")
    requests = [ld.Request("a fox", seed=0, negative_prompt=text) for text in ("blur", None)]
    steered, usual = ld.Decoder(model, nodes=1).generate(requests)
    assert records(tmp_path / "out")[0]["tokens"] == steered.tokens != usual.tokens
    # The same encoder under another name is no difference, so the first one named is the prompt.
    folder = checkpoints.locate("google/flan-t5-small")
    assert "run: negative_prompt is blur" in failing("generate", *flags, "--text-encoder", folder)


def test_ones_own_drafter_and_rule_come_only_from_the_command_line(command, lantern, tmp_path):
    rule = tmp_path / "rule.py"
    rule.write_text((EXAMPLES / "own_rule.py").read_text())
    command += [*LABELS, "--out", tmp_path / "out", "--rule", f"{rule}:lenient"]
    own = ["--draft", f"{EXAMPLES}/own_drafter.py:SecondLook"]
    lantern(*command, *own)
    assert sum(record["relaxed"] for record in records(tmp_path / "out")) > 0
    assert "0 new" in lantern(*command, *own)
    rule.write_text(rule.read_text().replace("= 2.0", "= 3.0"))
    assert "rule is lenient@" in lantern(*command, *own, fails=True)

    rule.write_text((EXAMPLES / "own_rule.py").read_text())
    (tmp_path / "trap.py").write_text("raise SystemExit")
    stored = tmp_path / "out/run.json"
    stored.write_text(
        json.dumps(json.loads(stored.read_text()) | {"draft": f"{tmp_path}/trap.py:x"})
    )
    assert "draft is" in lantern(*command, "--nodes", 2, fails=True)


def test_a_rank_with_faults_lets_the_other_finish(torchrun, tmp_path):
    flags = [*save(overflowing(), tmp_path), "--dtype", "float16", "--nodes", 1, "--batch-size", 1]
    with pytest.raises(subprocess.CalledProcessError):  # all of the first rank's images fail
        torchrun("generate", *flags, "--label", *[1, 2] * 20, "--out", tmp_path / "out")
    assert [record["index"] for record in records(tmp_path / "out")] == list(range(1, 40, 2))


def test_slips_in_a_typed_prompt(command, failing, capsys, tmp_path):
    command += ["--out", tmp_path / "out", "--prompt"]
    assert "--prompts reads a file" in failing(*command, tmp_path / "gpt.pt")
    with pytest.raises(SystemExit):
        failing(*command, "a dog\udc92s bone")
    assert "terminal's encoding" in capsys.readouterr().err
