"""A picture's tokens, to complete it from."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import lantern_decode as ld
from lantern_decode import demo


@pytest.fixture(scope="module")
def model():
    return ld.load_model(demo.MODEL, vq=demo.VQ, dtype=torch.float32)


@pytest.fixture(scope="module")
def picture(model):
    return ld.Decoder(model, draft="none").generate([4])[0].image.convert("L").convert("RGB")


def test_the_tokens_draw_the_picture_again_and_can_be_completed(model, picture):
    tokens = model.tokenize(picture)
    requests = [ld.Request(4, prefix=tokens), ld.Request(4, prefix=tokens[:32], seed=1)]
    again, completed = ld.Decoder(model, draft="none").generate(requests)
    assert np.abs(np.array(again.image, float) - np.array(picture)).mean() < 8
    assert completed.tokens[:32] == tokens[:32] and completed.tokens != tokens


def test_every_form_of_a_picture_has_the_same_tokens(model, picture, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright saves it
    picture.rotate(90).save(tmp_path / "turned.png", exif=exif)
    deep = Image.fromarray(np.array(picture.convert("L")).astype(np.uint16) * 257)
    forms = [picture.convert(mode) for mode in ("L", "RGBA", "CMYK")]
    forms += [deep, ImageOps.expand(picture, (9, 0), "red"), tmp_path / "turned.png"]
    expected = model.tokenize(picture)
    for form in [*forms, str(forms[-1])]:
        assert model.tokenize(form) == expected


def test_what_is_no_picture_is_refused(model, tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    for name in ("notes.png", "absent.png"):
        with pytest.raises(OSError, match=name):
            model.tokenize(tmp_path / name)
    with pytest.raises(TypeError, match="a PIL image or a path, not Tensor"):
        model.tokenize(torch.zeros(3, 32, 32))
