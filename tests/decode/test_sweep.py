import csv

import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from PIL import Image

import lantern_decode as ld
from lantern_decode.evaluation.ambiguity import top_probabilities
from lantern_decode.evaluation.quality import ClipScore, Features
from support.models import llamagen, logits_without_a_cache, save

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


def rows(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))


def test_a_grid_that_can_be_extended(features, lantern, tmp_path):
    out = tmp_path / "out"
    command = ["sweep", *save(llamagen(), tmp_path), "--features", features, "--out", out]
    command += ["--count", 30, "--batch-size", 30, "--rule", "exact", "bounded", "--delta", 0.5]
    printed = lantern(*command)
    assert "| FD |" in printed and "FID" not in printed and "CLIP" not in printed
    plain, exact, bounded = first = rows(out)
    assert (plain["draft"], plain["tokens_a_step"], plain["speed_up"]) == ("none", "1.0", "1.0")
    assert float(plain["distance"]) > 0  # two different samples of one law
    assert float(exact["pooled_share"]) == 0 < float(bounded["pooled_share"])
    assert 1 < float(exact["tokens_a_step"]) < float(bounded["tokens_a_step"])
    for name in ("sweep.png", "ambiguity.png"):
        with Image.open(out / name) as plot:
            assert plot.size == (1000, 400)
    lantern(*command, "--delta", 0.9)
    assert len(rows(out)) == 4 and all(row in rows(out) for row in first)
    assert "count is" in lantern(*command, "--count", 31, fails=True)


def test_captions_and_reference_images(features, clip, hub, lantern, tmp_path):
    hub("google/flan-t5-small")
    (tmp_path / "real").mkdir()
    for shade in (0, 90, 200):
        Image.new("L", (20, 9), shade).save(tmp_path / f"real/{shade}.png")
    flags = [*save(llamagen(caption=(8, 512)), tmp_path), "--features", features, "--clip", clip]
    flags += ["--reference", tmp_path / "real", "--prompt", "a bee", "a cab", "--count", 4]
    assert "CLIP score" in lantern("sweep", *flags, "--rule", "exact", "--out", tmp_path / "out")
    assert all(0 <= float(row["clip_score"]) <= 100 for row in rows(tmp_path / "out"))


def test_the_distance_is_frechets(features):
    torch.manual_seed(0)
    a, b = torch.randn(50, 4).double(), (2 * torch.randn(60, 4) + 1).double()
    root = scipy.linalg.sqrtm(a.T.cov().numpy() @ b.T.cov().numpy()).real
    expected = (
        (a.mean(0) - b.mean(0)).square().sum()
        + (a.T.cov() + b.T.cov()).trace()
        - 2 * np.trace(root)
    )
    assert Features(features, None, torch.device("cpu")).distance(a, b) == pytest.approx(
        float(expected)
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_clip_score_is_the_mean_floored_cosine(sign, clip):
    score = ClipScore(clip, torch.device("cpu"))
    score.network.text_projection.weight.data *= sign
    pictures, texts = (
        [Image.new("RGB", (8, 8), c) for c in ("red", "blue", "white")],
        ["a", "bad", "h"],
    )
    out = score.network(
        **score.processor(images=pictures, text=texts, padding=True, return_tensors="pt")
    )
    cosines = out.logits_per_image.diagonal() / score.network.logit_scale.exp()
    assert score(pictures, texts) == pytest.approx(
        100 * cosines.clamp(min=0).mean().item(), abs=1e-3
    )


def test_real_features_tell_images_apart(hub):
    features = Features(hub("facebook/dinov2-small"), 56, torch.device("cpu"))
    noise = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    a, b, flat = (
        features(map(Image.fromarray, x)) for x in (noise[:4], noise[4:], noise[:4] // 64)
    )
    assert features.distance(a, b) < features.distance(a, flat)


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
    torch.testing.assert_close(top_probabilities(model, [result], 2)[0], expected)
