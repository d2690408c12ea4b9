"""Text on its way to LlamaGen."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lantern_decode as ld
from lantern_decode.errors import BadValue
from lantern_decode.models import captions
from lantern_decode.models.cleaning import clean_caption
from support.families import save_tokenizer
from support.models import llamagen, save

CLEANED = {  # by LlamaGen's own program
    "a mug,fork & spoon": "a mug, fork spoon",
    "A  Red FOX": "a red fox",
    "a <b>bold</b> cat &amp; dog": "a bold cat dog",
    "see https://example.com/cats now": "see now",
    "“Open” — it’s 5×7 (roughly)...": '"open" - it\'s roughly',
    "my-very-cute-little-cat": "my very cute little cat",
    "a two-tone sky-blue car": "a two-tone sky-blue car",
    "C++ on a 100%25 wall": "c on a 100% wall",
    "photo.jpg of jc6640 by @me, free shipping": "of by",
    "'a quoted fox'": "a quoted fox",
    "a 海边 lighthouse: tall,": "a lighthouse: tall",
    "AC/DC #1 at 10.0.0.1 in 1234567": "ac dc at in",
    "<person> on page 3, click for more": "person on",
    "a ﬁsh": "a fish",
}


def test_cleaning_equals_llamagens():
    assert {caption: clean_caption(caption) for caption in CLEANED} == CLEANED


@pytest.fixture
def encoder(tmp_path):
    """A folder with a random T5 encoder, beside a LlamaGen that reads 8 of its states."""
    save(llamagen(caption=(8, 6)), tmp_path)
    words = len(save_tokenizer(tmp_path / "t5", ["<s>", "<pad>", "</s>"], []))
    config = transformers.T5Config(vocab_size=words, d_model=6, d_kv=4, d_ff=8, num_layers=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "t5")
    return tmp_path / "t5"


def load(encoder):
    path = encoder.with_name("gpt.pt")
    return ld.load_model(path, text_encoder=str(encoder), grid=4, heads=2, device="cpu")


def test_states_equal_a_padded_batchs(encoder):
    model, short, long = load(encoder), "A red  FOX (snow)", "a red fox in the snow " * 2
    assert len(ld.Decoder(model).generate([short, long])) == 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder, padding_side="right")
    options = {"padding": "max_length", "max_length": 8, "truncation": True, "return_tensors": "pt"}
    padded = tokenizer(["a red fox snow", long], **options)  # as LlamaGen encodes them
    theirs = transformers.T5EncoderModel.from_pretrained(encoder)
    states = theirs(padded.input_ids, padded.attention_mask).last_hidden_state
    for caption, row, mask in zip((short, long), states, padded.attention_mask, strict=True):
        torch.testing.assert_close(model.captions(caption), row[mask.bool()])
    assert [model.truncates(caption) for caption in (short, long)] == [False, True]
    assert [model.truncates("a " * words) for words in (7, 8)] == [False, True]  # and one special


@pytest.mark.parametrize(
    ("caption", "message"),
    [
        ("海边的灯塔", "leaves nothing of '海边的灯塔'"),
        ("一只狐狸，在雪地里。", "leaves nothing"),
        ("3只狐狸", "leaves nothing"),
        ("눈 속의 여우, 4k", "leaves nothing"),
        ("🦊", "leaves nothing"),
        ("https://example.com/fox", "leaves nothing"),
        ("a \ud83d fox", r"character 3 is the lone surrogate '\\ud83d'"),
        ("a" * 10**7, "the limit is 10,000"),
    ],
    ids=["Chinese", "punctuated", "counted", "Korean", "emoji", "link", "surrogate", "long"],
)
def test_a_caption_that_cannot_be_read_is_refused(caption, message, encoder):
    model = load(encoder)
    for check in (model.check, model.check_negative):
        with pytest.raises(BadValue, match=message):
            check(caption)
    model.check("")
    model.check("a sign that says 你好 🦊")
    assert "encoder" not in vars(model.captions)  # checking needs no weights


def test_an_encoder_other_than_the_authors_is_not_guessed(tmp_path):
    save(llamagen(caption=(8, 768)), tmp_path)
    model = ld.load_model(tmp_path / "gpt.pt", grid=4, heads=2)
    model.check(torch.zeros(3, 768))
    with pytest.raises(BadValue, match="probably --text-encoder google/flan-t5-base"):
        model.check("a fox")


def test_a_wrong_encoder_is_refused(encoder):
    with pytest.raises(ValueError, match="its width is 6, and the model reads 5"):
        captions.Captions(str(encoder), 8, 5, torch.device("cpu"))
    weights = load_file(encoder / "model.safetensors")
    del weights["encoder.final_layer_norm.weight"]
    save_file(weights, encoder / "new", {"format": "pt"})
    (encoder / "new").replace(encoder / "model.safetensors")
    with pytest.raises(ValueError, match="final_layer_norm.weight is missing"):
        load(encoder).condition(["a fox"])
