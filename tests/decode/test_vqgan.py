import pytest
import torch

from lantern_decode.io.checkpoints import read_weights
from lantern_decode.models.vqgan import VQGAN, VQConfig
from support import upstream

SMALL = VQConfig(codes=24, code_dim=4, widths=(8, 8, 16), latent=8, blocks=1, attention=(1,))


@pytest.fixture
def vq():
    torch.manual_seed(0)
    return VQGAN(SMALL).eval()


@pytest.mark.parametrize(
    ("source", "file", "tokens"),
    [(source, "llamagen-c2i/vq.pt", "greedy_tokens") for source in upstream.SOURCES]
    + [("small", "chameleon/vqgan.ckpt", "tokens")],
)
def test_equals_upstream(source, file, tokens):
    vq = VQGAN.from_state_dict(read_weights(upstream.checkpoints(source) / file))
    expected = upstream.read_expected(source, file.split("/")[0])
    torch.testing.assert_close(vq.decode(expected[tokens]), expected["pixels"], atol=1e-4, rtol=0)
    assert torch.equal(vq.encode(expected["pixels"]), expected["encoded"])


def test_sizes_come_from_shapes(vq):
    loaded = VQGAN.from_state_dict(vq.state_dict() | {"quantize.codebook_used": torch.zeros(9)})
    assert loaded.config == SMALL
    torch.testing.assert_close(loaded.codebook.norm(dim=1), torch.ones(24))
    tokens = torch.randint(24, (2, 2, 3))
    assert torch.equal(loaded.decode(tokens), vq.decode(tokens))
    assert loaded.decode(tokens).shape == (2, 3, 8, 12)


def test_errors_use_the_files_key_names():
    state = read_weights(upstream.checkpoints("small") / "chameleon/vqgan.ckpt")
    for key in (
        "decoder.up.2.block.1.conv1.bias",
        "encoder.down.1.block.0.conv1.weight",
        "encoder.mid.block_2.norm1.bias",
    ):
        with pytest.raises(ValueError, match=key):
            VQGAN.from_state_dict({name: state[name] for name in state if name != key})


@pytest.mark.parametrize("key", ["decoder.conv_in.weight", "quantize.embedding.weight"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_would_draw_black_are_refused(key, value, vq):
    state = vq.state_dict()
    state[key][1, 2] = value
    with pytest.raises(ValueError, match=f"{key} holds NaN or infinity"):
        VQGAN.from_state_dict(state)


def test_bad_input_is_named(vq):
    state = vq.state_dict()
    with pytest.raises(ValueError, match="no quantize.embedding.weight"):
        VQGAN.from_state_dict({"output.weight": torch.zeros(2, 2)})
    with pytest.raises(ValueError, match=r"decoder.conv_out.bias is \[4\] and should be \[3\]"):
        VQGAN.from_state_dict(state | {"decoder.conv_out.bias": torch.zeros(4)})
    del state["decoder.norm_out.bias"]
    with pytest.raises(ValueError, match="decoder.norm_out.bias is absent"):
        VQGAN.from_state_dict(state)
    with pytest.raises(ValueError, match="multiples of 4"):
        vq.encode(torch.zeros(1, 3, 8, 9))
    with pytest.raises(ValueError, match="square"):
        vq.decode(torch.zeros(1, 6, dtype=torch.long))
