import numpy as np
import pytest
from PIL import Image, features

from lantern_decode.io import images

pytestmark = pytest.mark.filterwarnings("error")

RAMP = np.arange(256).reshape(16, 16)


def levels(path):
    return np.array(images.read(path, 16, 16))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparency_is_on_white(mode, tmp_path):
    alpha = np.tile([0, 0, 128, 255], (16, 4))
    for hidden in (0, 200):
        grey = np.where(alpha == 0, hidden, 0)
        bands = np.dstack([grey] * (len(mode) - 1) + [alpha]).astype(np.uint8)
        Image.fromarray(bands).save(tmp_path / "a.png")
        assert (levels(tmp_path / "a.png") == 255 - alpha[..., None]).all()
        assert np.array(images.read(tmp_path / "a.png", 1, 1)).mean() == pytest.approx(159, abs=4)


@pytest.mark.parametrize(("mode", "name"), [("P", "a.gif"), ("P", "a.png"), ("L", "a.png")])
def test_one_transparent_color(mode, name, tmp_path):
    picture = Image.fromarray((RAMP % 2 * 100).astype(np.uint8)).convert(mode)
    picture.save(tmp_path / name, transparency=0)
    assert levels(tmp_path / name)[0, :2, 0].tolist() == [255, 100]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (RAMP * 257).astype(np.uint16)),
        ("a.tif", (RAMP * 257).astype(np.uint16)),
        ("a.tif", (RAMP / 255).astype(np.float32)),
        ("a.tif", RAMP.astype(np.float32)),
        ("a.tif", RAMP.astype(np.int32)),
    ],
)
def test_deep_pictures_are_scaled(name, values, tmp_path):
    Image.fromarray(values).save(tmp_path / name)
    assert (levels(tmp_path / name) == RAMP[..., None]).all()


@pytest.mark.parametrize(("white", "step"), [(65535, 257), (1020, 4), (65535, 1)])
def test_a_pgm_says_which_value_is_white(white, step, tmp_path):
    (tmp_path / "a.pgm").write_bytes(
        b"P5 16 16 %d " % white + (RAMP * step).astype(">u2").tobytes()
    )
    assert (levels(tmp_path / "a.pgm")[..., 0] == np.rint(RAMP * step * 255 / white)).all()


@pytest.mark.parametrize("values", [RAMP / 50, RAMP / 255 - 0.5, RAMP * 999, RAMP * np.nan])
def test_an_unknown_range_is_refused(values, tmp_path):
    Image.fromarray(values.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.warns(UserWarning, match="skipped .*a.tif.* which is white"):
        assert images.read(tmp_path / "a.tif", 16, 16) is None


def test_an_oblong_part_of_an_upright_picture(tmp_path):
    orientation = Image.Exif()
    orientation[274] = 6  # to be turned clockwise
    Image.fromarray(RAMP.astype(np.uint8)).save(tmp_path / "a.png", exif=orientation)
    found = np.array(images.read(tmp_path / "a.png", 8, 16))
    assert (found[..., 0] == np.rot90(RAMP, -1)[4:12]).all()


def test_whatever_pillow_reads_is_found_and_the_rest_named(tmp_path):
    kinds = {"a.jfif": "JPEG", "b.jpe": "JPEG", "c.jp2": "JPEG2000", "d.tga": "TGA", "e": "PNG"}
    if "avif" in features.get_supported_modules():
        kinds["f.avif"] = "AVIF"
    for name, kind in (kinds | {".hidden.png": "PNG", "g.eps": "EPS"}).items():
        Image.new("RGB", (4, 4), "red").save(tmp_path / name, kind)
    for name in ("h.heic", "a.txt", "metadata.csv"):
        (tmp_path / name).write_text("no picture")
    with pytest.warns(UserWarning, match="2 of the files .* skipped: g.eps, h.heic$"):
        found = images.find(tmp_path)
    assert [path.name for path in found] == list(kinds)
    assert all(levels(path)[0, 0, 0] > 240 for path in found)


def test_links_bring_each_image_once(tmp_path):
    for name in ("data/cats/a.png", "data/dogs/b.png", "far/c.png", "blob.png", "near/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(tmp_path / name)
    links = {
        "latest": ".",
        "all": "dogs",
        "best.png": "dogs/b.png",
        "cats/up": "../..",
        "cats/cached.png": "../../blob.png",
        "far": "../far",
        "far/back": "../data",
        "same": "../far",
        "loop": "loop",
    }
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    with pytest.warns(UserWarning, match="loop: it is a broken link"):
        found = images.find(tmp_path / "data")
    names = [path.relative_to(tmp_path / "data").as_posix() for path in found]
    assert names == ["cats/a.png", "cats/cached.png", "dogs/b.png", "far/c.png"]


def cubic_weights(old, new):
    """[new,old]: Keys' kernel with a = -0.75 on the four nearest pixels, the edges repeated."""
    weights = np.zeros((new, old))
    for i in range(new):
        centre = (i + 0.5) * old / new - 0.5
        for j in range(int(np.floor(centre)) - 1, int(np.floor(centre)) + 3):
            x = abs(j - centre)
            terms = [1.25, -2.25, 0, 1] if x <= 1 else [-0.75, 3.75, -6, 3]
            weights[i, np.clip(j, 0, old - 1)] += np.polyval(terms, x)
    return weights


def test_samples_are_resized_as_llamagen_does():
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    exact = np.einsum("ia,jb,abc->ijc", cubic_weights(32, 21), cubic_weights(32, 24), noise)
    found = np.array(images.resize_for_fid(Image.fromarray(noise), 21, 24))
    assert np.abs(found - exact.clip(0, 255)).max() <= 0.501
    assert (np.array(images.resize_for_fid(Image.fromarray(noise), 32, 32)) == noise).all()
