import csv
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import lantern_decode as ld
from lantern_decode.evaluation import charts, report, timing
from lantern_decode.evaluation.ambiguity import top_probabilities
from lantern_decode.evaluation.distances import frechet, precision_and_recall
from lantern_decode.evaluation.features import ClipScore, Inception, Pooled
from lantern_decode.evaluation.rows import Estimate, Row
from support.models import llamagen, logits_without_a_cache, save

EXAMPLES = Path(__file__).parents[2] / "python/examples"
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SIZE = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}


@pytest.fixture
def features(tmp_path):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**TINY, image_size=8, patch_size=4, initializer_range=1.0)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    transformers.BitImageProcessor(**SIZE).save_pretrained(tmp_path / "dino")
    return str(tmp_path / "dino")


@pytest.fixture
def clip(tmp_path):
    torch.manual_seed(0)
    letters = [c + end for c in "abcdefgh" for end in ("", "</w>")]
    vocabulary = {word: i for i, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    text = TINY | {"vocab_size": 18, "bos_token_id": 16, "eos_token_id": 17, "pad_token_id": 17}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=TINY | {"image_size": 8, "patch_size": 4}, projection_dim=2
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(**SIZE), tokenizer)
    processor.save_pretrained(tmp_path / "clip")
    return str(tmp_path / "clip")


@pytest.fixture
def command(features, tmp_path):
    flags = ["--features", features, "--out", tmp_path / "out", "--count", 6, "--rule", "exact"]
    return ["sweep", *save(llamagen(), tmp_path), *flags, "--draft", "jacobi"]


def rows(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))


def test_a_grid_that_can_be_extended(command, lantern, tmp_path):
    out = tmp_path / "out"
    command += ["--count", 30, "--batch-size", 15, "--rule", "exact", "bounded", "--delta", 0.5]
    printed = lantern(*command)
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
    (out / "rows/._none-exact.json").write_bytes(b"\0\5\26\7")
    lantern(*command, "--delta", 0.2)
    assert [row["budget"] for row in rows(out)] == ["", "", "0.2", "0.5"]
    assert all(row in rows(out) for row in first)
    assert "count is" in lantern(*command, "--count", 31, fails=True)


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes longer than a tiny sweep."""
    for name in ("trade_off", "acceptance", "ambiguity"):
        monkeypatch.setattr(charts, name, lambda *_: None)


def test_sizes_and_ones_own_methods(command, lantern, no_charts, tmp_path):
    own = f"{EXAMPLES}/own_drafter.py:SecondLook", f"{EXAMPLES}/own_rule.py:lenient"
    lantern(*command, "--draft", "recall", own[0], "--rule", "exact", own[1], "--nodes", "auto", 4)
    command += ["--drafter", tmp_path / "drafter", "--nodes", 4]
    printed = lantern(*command, "--draft", "recall", "dynamic", "--depth", 1, 3, "--beam", 3)
    table = rows(tmp_path / "out")
    found = [(r["draft"][:10], r["rule"][:7], r["nodes"], r["depth"]) for r in table[1:]]
    assert found == [
        ("SecondLook", "exact", "", ""), ("SecondLook", "lenient", "", ""),
        ("dynamic", "exact", "4", "1"), ("dynamic", "exact", "4", "3"),
        ("recall", "exact", "4", ""), ("recall", "exact", "auto", ""), ("recall", "exact", "4", ""),
    ]  # fmt: skip
    assert float(table[1]["pooled_share"]) == 0 < float(table[2]["pooled_share"])
    assert float(table[3]["tokens_a_step"]) < 2
    assert len({row["distance"] for row in table[5:]}) == 1  # recall's images are the same
    assert f"| auto ({table[6]['nodes_chosen']}) |" in printed and "| recall | yes |" in printed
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


def test_a_new_metric_needs_no_new_images(command, lantern, no_charts, tmp_path, monkeypatch):
    lantern(*command, "--seed", 3)
    before = rows(tmp_path / "out")
    expected = ld.Decoder(llamagen(), draft="none").generate([0, 1, 2] * 2, seed=3)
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
    assert "a finite number for each" in lantern(*command, *flags, fails=True)
    assert "defines no blue" in lantern(*command, "--score", tmp_path / "mine.py:blue", fails=True)


def test_captions_and_reference_images(features, clip, hub, lantern, failing, no_charts, tmp_path):
    hub("google/flan-t5-small")
    (tmp_path / "real").mkdir()
    for shade in (0, 90, 200):
        Image.new("L", (20, 9), shade).save(tmp_path / f"real/{shade}.png")
    flags = [*save(llamagen(caption=(8, 512)), tmp_path), "--features", features, "--clip", clip]
    flags += ["--reference", tmp_path / "real", "--prompt", "a bee", "a cab", "--count", 4]
    flags += ["--draft", "none", "--out", tmp_path / "out"]
    assert "CLIP score" in lantern("sweep", *flags)
    assert all(0 <= float(row["clip_score"]) <= 100 for row in rows(tmp_path / "out"))
    Image.new("L", (20, 9), 7).save(tmp_path / "real/0.png")
    assert "reference is" in failing("sweep", *flags)


def test_a_machine_that_slows_down_does_not_change_the_speed_up(monkeypatch):
    model, clock = llamagen(), types.SimpleNamespace(now=1.0)
    result = ld.Decoder(model, draft="none").generate([0])[0]

    def decoder(cost):
        def stream(prompts, **_):
            clock.now *= np.exp(cost * len(prompts) / 100)  # an image takes ever longer
            return [result] * len(prompts)

        return types.SimpleNamespace(stream=stream)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock.now)
    drawn = timing.draw(model, decoder(0.5), [0] * 200, 0, 2, decoder(1))
    assert clock.now > 3 and drawn.figures()["speed_up"].value == pytest.approx(2, rel=0.01)


def test_every_batch_size_is_met_before_the_clock_starts():
    model, sizes = llamagen(), []
    (result,) = ld.Decoder(model, draft="none").generate([0])

    def stream(prompts, **_):
        sizes.append(len(prompts))
        return [result] * len(prompts)

    timing.draw(model, types.SimpleNamespace(stream=stream), [0] * 11, 0, 4, None)
    assert sizes[:2] == [4, 3] and sum(sizes[2:]) == 11  # auto calibrates on the first


def test_acceptance_by_depth_and_over_the_image():
    drawn = timing.Drawn(llamagen(grid=2), 2)
    for index, accepted in enumerate([[1, 3], [1, 1, 2]]):
        result = {"tokens": [0] * 4, "steps": len(accepted), "relaxed": 0, "accepted": accepted}
        drawn.add(index, types.SimpleNamespace(**result))
    assert drawn.by_depth() == pytest.approx([2 / 3, 1 / 3])
    assert drawn.by_cell() == [[0, 0.5], [1, 0]]
    assert drawn.figures()["tokens_a_step"] == pytest.approx((1.6, 1.6 * 0.5 / 2.5), rel=1e-3)


def test_figures_are_rounded_at_their_error():
    figures = {"tokens_a_step": Estimate(3.14159, 0.023), "distance": Estimate(1234.5, 61)}
    row = Row({"draft": "none", "rule": "exact"}, figures | {"seconds": Estimate(1)})
    assert report.table([row], "FD").endswith("| none | exact | 3.14 ± 0.02 | 1234 ± 61 |\n")


def test_the_distance_is_frechets():
    torch.manual_seed(0)
    a, b = torch.randn(50, 4).double(), (2 * torch.randn(60, 4) + 1).double()
    root = scipy.linalg.sqrtm(a.T.cov().numpy() @ b.T.cov().numpy()).real
    expected = (
        (a.mean(0) - b.mean(0)).square().sum()
        + (a.T.cov() + b.T.cov()).trace()
        - 2 * np.trace(root)
    )
    assert frechet(a, b).value == pytest.approx(float(expected))


def test_its_error_is_the_spread_of_repeats():
    torch.manual_seed(0)
    reference = torch.randn(200, 4) + 1
    values, errors = np.array([frechet(torch.randn(100, 4), reference) for _ in range(40)]).T
    assert errors.mean() == pytest.approx(values.std(), rel=0.3)


def test_precision_and_recall():
    def covered(points, others):
        radii = scipy.spatial.KDTree(others).query(others, 4)[0][:, 3]
        return (scipy.spatial.distance.cdist(points, others) <= radii).any(1).mean()

    torch.manual_seed(0)
    narrow, real = 0.4 * torch.randn(1100, 3).double(), torch.randn(200, 3).double()
    precision, recall = (figure.value for figure in precision_and_recall(narrow, real))
    assert (precision, recall) == pytest.approx((covered(narrow, real), covered(real, narrow)))
    assert precision > 0.9 and recall < 0.6


def test_inception_does_its_own_resizing(monkeypatch):
    class Extractor(torch.nn.Module):  # torch-fidelity's has weights that must be downloaded
        def __init__(self, name, layers):
            super().__init__()
            assert (name, layers) == ("inception-v3-compat", ["2048"])

        def forward(self, levels):
            return (levels,)

    library = types.SimpleNamespace(FeatureExtractorInceptionV3=Extractor)
    monkeypatch.setitem(sys.modules, "torch_fidelity", library)
    seen = Inception(torch.device("cpu"))([Image.new("RGB", (5, 5), (1, 2, 3))])
    assert (seen.dtype, seen.shape) == (torch.uint8, (1, 3, 5, 5))
    assert seen[0, :, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("sign", [1, -1])
def test_clip_score_is_the_floored_cosine(sign, clip):
    score = ClipScore(clip, torch.device("cpu"))
    score.network.text_projection.weight.data *= sign
    pictures = [Image.new("RGB", (8, 8), color) for color in ("red", "blue", "white")]
    texts = ["a", "bad", "h"]
    out = score.network(
        **score.processor(images=pictures, text=texts, padding=True, return_tensors="pt")
    )
    cosines = out.logits_per_image.diagonal() / score.network.logit_scale.exp()
    torch.testing.assert_close(
        score(pictures, texts), 100 * cosines.clamp(min=0), atol=1e-3, rtol=0
    )


def test_real_features_tell_images_apart(hub):
    features = Pooled(hub("facebook/dinov2-small"), 56, torch.device("cpu"))
    noise = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    a, b, flat = (
        features(list(map(Image.fromarray, x))) for x in (noise[:4], noise[4:], noise[:4] // 64)
    )
    assert frechet(a, b).value < frechet(a, flat).value


def test_ambiguity():
    model = llamagen()
    (result,) = ld.Decoder(model).generate([1])
    p = (
        logits_without_a_cache(model, [1], torch.tensor([result.tokens[:-1]]), 2)[0]
        .softmax(1)
        .sort()
        .values
    )
    expected = torch.stack([p[:, -1], p[:, -10:].sum(1)], 1).float()
    torch.testing.assert_close(
        top_probabilities(model, [ld.Request(1)], torch.tensor([result.tokens]), 2)[0], expected
    )
