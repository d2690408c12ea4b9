"""Oblong images, against a plain loop over transformers' layers with the authors' formats."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

import lantern_decode as ld
from lantern_decode.errors import BadValue
from lantern_decode.io.images import to_pixels
from lantern_decode.method import DRAFTS
from lantern_decode.models.loading import outline_model
from support import families
from support.models import drafter_for, small

GRIDS = {"lumina": (4, 32), "emu3": (3, 5)}  # the sizes that the small vocabularies can spell
PROMPT = "a red fox"
CFG = 3.0


def lumina_format(theirs, tokenizer):
    """The ids before the image with and without the prompt, and each position's allowed ids."""
    token = theirs.config.vocabulary_map
    header = [token["<racm3:break>"], token["<reserved08802>"], token["<reserved08816>"]]
    text = f"Generate an image of 512x64 according to the following prompt:\n{PROMPT}"
    row = [list(range(4, 4 + families.CODES))] * 32 + [[token["<reserved08799>"]]]
    prompt = [*tokenizer(text).input_ids, token["<reserved08706>"], *header]
    return prompt, header, row * 4 + [[token["<eoss>"]]]


def emu3_format(theirs, tokenizer):
    mapping = theirs.model.vocabulary_mapping
    header = "<|image start|>3*5<|image token|>"
    end = tokenizer.convert_tokens_to_ids(["<|extra_201|>", "<|image end|>", "</s>"])
    row = [mapping.image_tokens] * 5 + [[mapping.eol_token_id]]
    allowed = row * 3 + [[token] for token in end]
    return tokenizer(PROMPT + header).input_ids, tokenizer(header).input_ids, allowed


@pytest.fixture(scope="module", params=GRIDS)
def family(request, tmp_path_factory):
    name = request.param
    folder = tmp_path_factory.mktemp(name)
    theirs, options = families.save(name, folder)
    options["grid"] = GRIDS[name]
    ours = ld.load_model(folder, device="cpu", dtype=torch.float32, **options)
    return SimpleNamespace(name=name, folder=folder, options=options, theirs=theirs, ours=ours)


@pytest.mark.parametrize("draft", DRAFTS)
def test_each_greedy_token_is_transformers(family, draft):
    model = family.ours
    options = {"draft": draft, "cfg_scale": CFG, "temperature": 0, **small(draft)}
    (result,) = ld.Decoder(model, drafter_for(model), **options).generate([PROMPT])
    ids = model.ids[result.tokens].tolist()

    theirs = family.theirs
    spell = lumina_format if family.name == "lumina" else emu3_format
    prompt, null, allowed = spell(theirs, transformers.AutoTokenizer.from_pretrained(family.folder))
    backbone = getattr(theirs.model, "text_model", theirs.model)
    cond, uncond = (
        theirs.lm_head(backbone(torch.tensor([start + ids[:-1]])).last_hidden_state[0, -len(ids) :])
        for start in (prompt, null)
    )
    guided = uncond + CFG * (cond - uncond)
    assert ids == [some[row[some].argmax()] for row, some in zip(guided, allowed, strict=True)]
    rows, columns = GRIDS[family.name]
    assert result.image.size == (2 * columns, 2 * rows)


def test_the_size_is_spelled_in_the_authors_order(family, monkeypatch):
    """The small tokenizers know few numbers, so this reads the text itself."""
    texts = []
    monkeypatch.setattr(family.ours, "text_ids", lambda text: texts.append(text) or [])
    family.ours.prompt_ids(PROMPT)
    assert (" 512x64 " if family.name == "lumina" else ">3*5<") in texts[0]


def test_a_picture_and_its_tokens(family):
    model = family.ours
    rows, columns = model.grid
    assert (model.image_size(), model.row) == ((2 * rows, 2 * columns), columns + 1)
    torch.manual_seed(0)
    picture = Image.fromarray(torch.randint(256, (2 * rows, 2 * columns, 3)).byte().numpy())
    tall = Image.new("RGB", (picture.width, 3 * picture.height))
    tall.paste(picture, (0, picture.height))
    tokens = torch.tensor([model.tokenize(tall)])
    pixels = to_pixels(picture)[None]
    if family.name == "lumina":
        codes = model.vq.encode(pixels).view(1, rows, columns)
        expected = model.vq.decode(codes)
    else:
        vq = family.theirs.model.vqmodel
        codes = torch.stack(vq.encode(pixels, torch.tensor([pixels.shape[2:]])).image_tokens)
        expected = family.theirs.model.decode_image_tokens(model.ids[tokens], rows, columns)
    assert torch.equal(model.to_grid(tokens), codes)
    torch.testing.assert_close(model.decode(tokens), expected)
    request = ld.Request(PROMPT, prefix=tokens[0, :-2])
    assert ld.Decoder(model, draft="none").generate([request])[0].tokens == tokens[0].tolist()


def test_a_grid_past_the_positions_is_refused(family):
    grid = (64, 256) if family.name == "emu3" else (256, 256)
    with pytest.raises(BadValue, match="smaller --grid|lacks token"):
        outline_model(family.folder, **family.options | {"grid": grid})


@pytest.mark.parametrize("name", ["anole", "janus", "llamagen"])
def test_the_other_families_refuse(name, tmp_path):
    options = {} if name == "llamagen" else families.save(name, tmp_path)[1]
    with pytest.raises(BadValue, match="only square images, so --grid cannot be 2x4"):
        ld.load_model("demo" if name == "llamagen" else tmp_path, **options | {"grid": (2, 4)})
