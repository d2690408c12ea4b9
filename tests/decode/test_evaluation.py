import sys
import tracemalloc
import types
import zipfile

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import torch
import transformers
from PIL import Image

import lantern_decode as ld
from lantern_decode.errors import BadValue
from lantern_decode.evaluation import quality, report, timing
from lantern_decode.evaluation.ambiguity import top_probabilities
from lantern_decode.evaluation.distances import frechet, precision_and_recall
from lantern_decode.evaluation.features import ClipScore, Inception, Pooled
from lantern_decode.evaluation.reference import Reference
from lantern_decode.evaluation.rows import Estimate, Row
from support.encoders import SIZE, TINY
from support.models import llamagen, logits_without_a_cache


def test_a_machine_that_slows_down_does_not_change_the_speed_up(monkeypatch):
    model = llamagen()
    clock = types.SimpleNamespace(now=1.0)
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
    model = llamagen()
    sizes = []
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
    a = torch.randn(50, 4).double()
    b = (2 * torch.randn(60, 4) + 1).double()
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
    narrow = 0.4 * torch.randn(1100, 3).double()
    real = torch.randn(200, 3).double()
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


def test_a_network_with_an_untrained_pooler_is_refused(tmp_path):
    config = transformers.ViTConfig(**TINY, image_size=8, patch_size=4)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.BitImageProcessor(**SIZE).save_pretrained(tmp_path)
    with pytest.raises(BadValue, match="no trained pooling layer"):
        Pooled(str(tmp_path), None, torch.device("cpu"))


def test_every_image_is_scored_with_its_own_prompt():
    shades = range(2 * quality.BATCH + 5)
    pictures = (Image.new("L", (1, 1), shade) for shade in shades)

    def match(batch, prompts):
        return [x.getpixel((0, 0)) == prompt for x, prompt in zip(batch, prompts, strict=False)]

    assert quality.measure([quality.score("match", match, "")], pictures, shades)["match"] == (1, 0)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_the_same_reference_as_its_folder(save, tmp_path):
    array = np.random.default_rng(0).integers(256, size=(3, 6, 10, 3), dtype=np.uint8)
    (tmp_path / "folder").mkdir()
    for number, levels in enumerate(array):
        Image.fromarray(levels).save(tmp_path / f"folder/{number}.png")
    save(tmp_path / "adm.npz", array, mu=np.zeros(4))
    save(tmp_path / "named.npz", images=array)
    for name in ("folder", "adm.npz", "named.npz"):
        reference = Reference(tmp_path / name)
        assert np.array_equal(list(reference.pictures(6, 10)), array)
        assert np.array_equal(list(reference.pictures(6, 6)), array[:, :, 2:8])


def test_an_npz_is_read_an_image_at_a_time(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.zeros((400, 128, 128, 3), np.uint8))  # 20 MB
    tracemalloc.start()
    count = sum(1 for _ in Reference(tmp_path / "a.npz").pictures(8, 8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400 and peak < 2e6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mu": np.zeros(2), "sigma": np.eye(2)}, "mu, sigma, and no arr_0"),
        ({"arr_0": np.zeros((2, 4, 4, 3))}, "not float64"),
        ({"arr_0": np.zeros((2, 3, 4, 4), np.uint8)}, "2, 3, 4, 4"),
        ({"arr_0": np.zeros((2, 4, 4, 3), np.uint8, order="F")}, "Fortran"),
        ({"arr_0": np.array([{}, {}])}, "not object"),  # which would be unpickled
        ({"arr_0": np.zeros((2, 1, 9000, 3), np.uint8)}, "8,192"),
        ({"arr_0": np.zeros((1, 4, 4, 3), np.uint8)}, "at least 2"),
    ],
)
def test_an_npz_of_something_else_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(BadValue, match=message):
        Reference(tmp_path / "a.npz")


def test_a_damaged_npz_is_refused(tmp_path):
    path = tmp_path / "a.npz"
    with zipfile.ZipFile(path, "w") as archive, archive.open("arr_0.npy", "w") as array:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 4, 4, 3)}
        np.lib.format.write_array_header_1_0(array, header)
    with pytest.raises(BadValue, match="not as long as its shape"):
        Reference(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(BadValue, match="as an npz"):
        Reference(path)
