import json
import re
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lantern_decode as ld
from lantern_decode import jobs
from lantern_decode.io import checkpoints, images
from lantern_decode.jobs import image_folder, layouts
from support.commands import SMALL_T5, records, saved_model
from support.faulty import overflowing
from support.models import llamagen, save

EXAMPLES = Path(__file__).parents[2] / "python/examples"
LABELS = ["--label", 2, 0, 1, 1, 2]


@pytest.fixture
def command(tmp_path):
    # In a GPU's default dtype, another batch or size can round an image differently.
    return ["generate", *save(llamagen(), tmp_path), "--batch-size", 2, "--dtype", "float32"]


def contents(folder):
    """Without run.json, which on a GPU records the batch size."""
    kept = (path for path in folder.iterdir() if path.name not in (".lock", "run.json"))
    return {path.name: path.read_bytes() for path in kept}


def test_outputs_match_the_python_api(lantern, tmp_path):
    flags = [*save(llamagen(), tmp_path), *LABELS, "--seed", 7, "--nodes", 4]
    assert "5 new" in lantern("generate", *flags, "--out", tmp_path / "out")
    expected = ld.Decoder(saved_model(tmp_path), nodes=4).generate(LABELS[1:], seed=7)
    for record, result in zip(records(tmp_path / "out"), expected, strict=True):
        found = [record[key] for key in ("label", "seed", "tokens", "steps")]
        assert found == [result.prompt, result.seed, result.tokens, result.steps]
        with Image.open(tmp_path / "out" / record["file"]) as image:
            assert image.tobytes() == result.image.tobytes()


@pytest.mark.parametrize(
    "rule",
    [
        ["lantern", "--k", 11, "--delta", 0.5],
        ["lantern++", "--k", 10, "--ratio", 9],
        ["bounded", "--k", 5, "--delta", 0.9],
    ],
)
def test_rules_and_a_tree_of_ones_own(rule, command, lantern, tmp_path):
    drafting = ["--drafter", tmp_path / "drafter", "--draft", "static", "--tree", "[[0],[1],[0,0]]"]
    lantern(*command, *LABELS, *drafting, "--rule", *rule, "--out", tmp_path / "out")
    assert sum(record["relaxed"] for record in records(tmp_path / "out")) > 0
    assert (
        min(record["steps"] for record in records(tmp_path / "out")) >= 6
    )  # at most 3 tokens a step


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
        (["--label", 0, "--rule", "bounded", "--k", 12], "k must be below"),
        (["--label", 0, "--temperature", -1], "temperature"),
        (["--label", 0, "--draft", "recall", "--rule", "bounded"], "corrected"),
        (["--label", 0, "--nodes", 257], "nodes"),
        (["--label", 0, "--negative-prompt", "blur"], "negative"),
        (["--label", 0, "--rule", "absent.py:mine"], "absent.py does not exist"),
        (["--label", 0, "--rule", "os:system"], "file.py:name"),
        (["--label", 0, "--tree", "[[1]]"], "gap"),
        (["--label", 0, "--model", "absent.pt"], "absent.pt does not exist"),
        (["--label", 0, "--vq", "absent.pt"], "absent.pt does not exist"),
        (["--label", 0, "--drafter", "absent"], "absent does not exist"),
        (["--label", 0, "--drafter", "demo"], "not a drafter for this model"),
        (["--label", 0, "--delta", 0.4], "--delta"),
        (["--label", 0, "--rule", "lantern"], "--drafter"),
        (["--label", 0, "--column", "text"], "--prompts"),
        (["--label", 0, "--count", 4, "--per-prompt", 2], "--per-prompt"),
        (["--label", 0, "--layout", "geneval"], "tag"),
        (["--label", 0, "--layout", "dpg"], "name"),
        (["--label", 0, "--grid", "2x8"], "square"),
    ],
)
def test_one_line_before_any_work(flags, message, command, lantern, no_weights, tmp_path):
    no_weights()
    assert message in lantern(*command, *flags, "--out", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("text", ["[(0,), (0, 0)]", "tree = [\n  [0, 0], [0],  # two\n]\n"])
def test_trees_as_medusa_and_eagle_write_them(text, tmp_path):
    (tmp_path / "tree.py").write_text(text)
    for given in (text, str(tmp_path / "tree.py")):
        assert sorted(map(list, jobs.read_tree(given))) == [[0], [0, 0]]
    with pytest.raises(ValueError, match="--tree"):
        jobs.read_tree("[print(1)]")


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
    layout = layouts.Flat(tmp_path, [], 1)
    peaks = []
    for _ in range(2):  # once, Python may import a module or enlarge its table of names
        (tmp_path / "results.jsonl").write_text("".join(reversed(lines)))
        tracemalloc.start()
        assert image_folder.tidy(layout, count).all()
        image_folder.write_npz(layout, count, 64, 64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 600_000  # each is 2.4 MB
    assert (tmp_path / "results.jsonl").read_text() == "".join(lines)


def test_pixels_that_are_not_numbers_are_refused():
    with pytest.raises(ValueError, match="NaN"):
        images.to_image(torch.full((3, 2, 2), torch.nan))


def test_the_default_draws_plain_samplings_images_and_says_its_size(command, lantern, tmp_path):
    printed = lantern(*command, *LABELS, "--out", tmp_path / "auto")
    recorded = json.loads((tmp_path / "auto/run.json").read_text())["nodes"]
    assert ("--nodes auto chose" in printed) == (recorded == "auto")
    lantern(*command, *LABELS, "--draft", "none", "--out", tmp_path / "plain")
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
    encoder = hub(*SMALL_T5)
    flags += ["--text-encoder", encoder, "--out", tmp_path / "out"]
    lantern("generate", *flags, "--negative-prompt", "blur")
    model = saved_model(tmp_path, text_encoder=encoder)
    requests = [ld.Request("a fox", seed=0, negative_prompt=text) for text in ("blur", None)]
    steered, usual = ld.Decoder(model, nodes=1).generate(requests, batch_size=1)
    assert records(tmp_path / "out")[0]["tokens"] == steered.tokens != usual.tokens
    assert "run: negative_prompt is blur" in failing("generate", *flags)
    # The same encoder under another name is no difference.
    flags += ["--negative-prompt", "blur", "--text-encoder"]
    assert "0 new" in lantern("generate", *flags, checkpoints.locate(encoder))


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


def test_no_guidance_is_told_from_no_prompt(command, lantern, tmp_path):
    command += ["--label", 0, "--nodes", 1, "--cfg"]
    assert "--cfg 1 is guidance off" in lantern(*command, 0, "--out", tmp_path / "zero")
    assert "warning" not in lantern(*command, 1, "--out", tmp_path / "one")


def test_the_demo_model_needs_no_other_flag(lantern, tmp_path):
    lantern("generate", "--model", "demo", "--drafter", "demo", "--label", 7, "--out", tmp_path)
    with Image.open(tmp_path / "00000.png") as image:
        assert image.size == (32, 32)


def test_the_version(lantern, capsys):
    with pytest.raises(SystemExit, match="0"):
        lantern("--version")
    assert re.fullmatch(r"lantern-kernels \d+\.\d+\.\d+\S*\n", capsys.readouterr().out)
