import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import lantern_decode as ld
from lantern_decode.engine.memory import batch_shows
from lantern_decode.evaluation import timing
from support import encoders
from support.commands import SMALL_T5, saved_model
from support.models import llamagen, save

EXAMPLES = Path(__file__).parents[2] / "python/examples"


@pytest.fixture
def features(tmp_path):
    return encoders.dino(tmp_path)


@pytest.fixture
def command(features, tmp_path):
    flags = ["--features", features, "--out", tmp_path / "out", "--count", 6, "--rule", "exact"]
    return ["sweep", *save(llamagen(), tmp_path), *flags, "--draft", "jacobi"]


def rows(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))


def test_a_grid_that_can_be_extended(command, lantern, tmp_path):
    out = tmp_path / "out"
    command += ["--count", 30, "--batch-size", 15, "--rule", "exact", "bounded", "--delta", 0.5]
    command += ["--k", 11]
    printed = lantern(*command)
    assert printed.index("3 rows to run, of 30 images each") < printed.index("1/3 ")
    assert "| FD | Precision | Recall |" in printed and "FID" not in printed
    plain, exact, bounded = first = rows(out)
    assert (plain["draft"], plain["tokens_a_step"], plain["speed_up"]) == ("none", "1.0", "1.0")
    assert float(plain["distance"]) > 0  # two different samples of one law
    assert float(exact["pooled_share"]) == 0 < float(bounded["pooled_share"])
    assert 1 < float(exact["tokens_a_step"]) < float(bounded["tokens_a_step"])
    for name in ("tokens_a_step", "speed_up", "pooled_share", "distance"):
        assert float(bounded[f"{name}_error"]) > 0
    for name in ("sweep.png", "acceptance.png", "ambiguity.png"):
        with Image.open(out / name) as plot:
            assert plot.width >= 1000
    assert (out / "sheet.png").stat().st_size
    (out / "rows/._none-exact.json").write_bytes(b"\0\5\26\7")
    assert "each; 3 are already there" in lantern(*command, "--delta", 0.2)
    assert [row["budget"] for row in rows(out)] == ["", "", "0.2", "0.5"]
    kept = [row for row in rows(out) if row["budget"] != "0.2"]
    assert [row | {"name": ""} for row in kept] == [row | {"name": ""} for row in first]
    assert "count is" in lantern(*command, "--count", 31, fails=True)


def test_sizes_and_ones_own_methods(command, lantern, no_charts, tmp_path):
    command += ["--dtype", "float32"]  # in a GPU's default, a size can round an image differently
    own = f"{EXAMPLES}/own_drafter.py:SecondLook", f"{EXAMPLES}/own_rule.py:lenient"
    lantern(*command, "--draft", "recall", own[0], "--rule", "exact", own[1], "--nodes", "auto", 4)
    command += ["--drafter", tmp_path / "drafter", "--nodes", 4]
    printed = lantern(*command, "--draft", "recall", "dynamic", "--depth", 1, 3, "--beam", 3)
    table = rows(tmp_path / "out")
    drafts = ["SecondLook"] * 2 + ["dynamic"] * 2 + ["recall"] * 3
    assert [row["draft"].partition("@")[0] for row in table[1:]] == drafts
    assert [row["rule"].partition("@")[0] for row in table[1:3]] == ["exact", "lenient"]
    assert [(row["nodes"], row["depth"]) for row in table[3:5]] == [("4", "1"), ("4", "3")]
    assert "4" in (table[5]["nodes"], table[6]["nodes"]) and table[7]["nodes"] == "4"
    assert float(table[1]["pooled_share"]) == 0 < float(table[2]["pooled_share"])
    assert float(table[3]["tokens_a_step"]) < 2
    assert len({row["distance"] for row in table[5:]}) == 1  # recall's images are the same
    timed = not batch_shows(saved_model(tmp_path, dtype=torch.float32))
    assert (f"| auto ({table[6]['nodes_chosen']}) |" in printed) == timed
    assert "| recall | yes |" in printed
    assert "corrected" in lantern(*command, "--draft", "recall", "--rule", "bounded", fails=True)


def test_ranks_share_the_rows(command, lantern, no_charts, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, count in ((0, 2), (1, 3)):
        monkeypatch.setenv("RANK", str(rank))
        lantern(*command, "--window", 2, 3)
        assert len(rows(tmp_path / "out")) == count


def test_a_row_that_faults_is_left_out(command, failing, no_charts, tmp_path):
    source = (EXAMPLES / "own_drafter.py").read_text()
    (tmp_path / "mine.py").write_text(
        source.replace("[batch.last, draft]", "[batch.last, draft + 99]")
    )
    assert "BAD_TOKEN" in failing(*command, "--draft", tmp_path / "mine.py:SecondLook", "jacobi")
    assert [row["draft"] for row in rows(tmp_path / "out")] == ["none", "jacobi"]


def test_several_shapes_in_one_folder(command, lantern, no_charts, tmp_path):
    lantern(*command, "--window", 2, 10, "--rule", "lantern++", "--k", 5, 2)
    static = ["--drafter", tmp_path / "drafter", "--draft", "static", "--tree"]
    lantern(*command, *static, "[[0]]", "[[0],[0,0]]")
    found = [(row["window"], row["k"], row["tree"]) for row in rows(tmp_path / "out")[1:]]
    assert found == [
        *((window, k, "") for window in ("2", "10") for k in "25"),
        *(("", "", tree) for tree in ("[[0]]", "[[0], [0, 0]]")),
    ]
    assert float(rows(tmp_path / "out")[-2]["tokens_a_step"]) < 2


def test_a_new_metric_needs_no_new_images(
    command, lantern, failing, no_charts, tmp_path, monkeypatch
):
    lantern(*command, "--seed", 3)
    before = rows(tmp_path / "out")
    expected = ld.Decoder(saved_model(tmp_path), draft="none").generate([0, 1, 2] * 2, seed=3)
    (stored,) = tmp_path.glob("out/rows/none-*.safetensors")
    assert load_file(stored)["tokens"].tolist() == [result.tokens for result in expected]

    monkeypatch.setattr(timing, "draw", None)
    source = "def red(images, prompts): return [{} * i.getpixel((0, 0))[0] + p for i, p in zip(images, prompts)]"  # noqa: E501
    for factor in (1, -2):  # an edited function is run again
        (tmp_path / "mine.py").write_text(source.format(factor))
        flags = ["--seed", 3, "--score", f"{tmp_path}/mine.py:red", "--feature-size", 4]
        assert "| red |" in lantern(*command, *flags)
        values = [factor * result.image.getpixel((0, 0))[0] + result.prompt for result in expected]
        plain = rows(tmp_path / "out")[0]
        assert float(plain["score_red"]) == pytest.approx(np.mean(values))
        assert float(plain["score_red_error"]) == pytest.approx(np.std(values, ddof=1) / 6**0.5)
    assert plain["distance"] != before[0]["distance"]

    (tmp_path / "mine.py").write_text("def red(images, prompts): return 1.0")
    assert "a finite number for each" in failing(*command, *flags)
    assert "defines no blue" in lantern(*command, "--score", tmp_path / "mine.py:blue", fails=True)


def test_captions_and_reference_images(features, clip, hub, lantern, failing, no_charts, tmp_path):
    (tmp_path / "real").mkdir()
    for shade in (0, 90, 200):
        Image.new("L", (20, 9), shade).save(tmp_path / f"real/{shade}.png")
    flags = [*save(llamagen(caption=(8, 512)), tmp_path), "--features", features, "--clip", clip]
    flags += ["--reference", tmp_path / "real", "--prompt", "a bee", "a cab", "--count", 4]
    flags += ["--draft", "none", "--out", tmp_path / "out"]
    flags += ["--text-encoder", hub(*SMALL_T5)]
    assert "CLIP score" in lantern("sweep", *flags)
    assert all(0 <= float(row["clip_score"]) <= 100 for row in rows(tmp_path / "out"))
    Image.new("L", (20, 9), 7).save(tmp_path / "real/0.png")
    assert "reference is" in failing("sweep", *flags)


def test_a_rows_own_seed_is_used_and_the_reference_has_others(
    command, lantern, no_charts, tmp_path
):
    (tmp_path / "p.csv").write_text("label,seed,cfg\n2,40,1\n0,50,9\n")
    lantern(*command, "--prompts", tmp_path / "p.csv", "--count", 2, "--draft", "none")
    requests = [ld.Request(2, seed=40, cfg_scale=1), ld.Request(0, seed=50, cfg_scale=9)]
    expected = ld.Decoder(saved_model(tmp_path), draft="none").generate(requests)
    (plain,) = tmp_path.glob("out/rows/*none*.safetensors")
    tokens = load_file(plain)["tokens"].tolist()
    assert tokens == [result.tokens for result in expected]
    assert load_file(plain.with_name("reference-tokens.safetensors"))["tokens"].tolist() != tokens


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reference", "absent"], "absent"),
        (["--count", 1], "--count"),
        (["--label", 3], "label 3"),
        (["--rule", "bounded", "--k", 12], "k must be below"),
    ],
)
def test_one_line_before_any_weights(flags, message, command, lantern, no_weights, tmp_path):
    no_weights()
    assert message in lantern(*command, *flags, fails=True)
    assert not (tmp_path / "out").exists()


def test_an_npz_of_generate_as_the_reference(command, lantern, no_charts, tmp_path):
    model = command[1 : command.index("--features")]
    lantern(
        "generate", *model, "--count", 6, "--draft", "none", "--npz", "--out", tmp_path / "real"
    )
    lantern(*command, "--draft", "none", "--reference", tmp_path / "real/samples.npz")
    (plain,) = rows(tmp_path / "out")  # which drew those very images
    assert float(plain["distance"]) == pytest.approx(0, abs=0.01)
