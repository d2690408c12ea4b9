import pytest
import torch
from safetensors.torch import load_file

from lantern_decode.models.vqgan import VQGAN, VQConfig

SMALL = VQConfig(codes=24, code_dim=4, widths=(8, 8, 16), latent=8, blocks=1, attention=(1,))


@pytest.fixture
def vq():
    torch.manual_seed(0)
    return VQGAN(SMALL).eval()


def test_reproduces_llamagen(conformance):
    folder = conformance / "llamagen-c2i"
    vq = VQGAN.from_state_dict(torch.load(folder / "vq.pt", weights_only=True)["model"])
    expected = load_file(folder / "expected.safetensors")
    pixels = vq.decode(expected["greedy_tokens"])
    torch.testing.assert_close(pixels, expected["pixels"], atol=1e-4, rtol=0)
    assert torch.equal(vq.encode(expected["pixels"]), expected["encoded"])


def test_sizes_come_from_shapes(vq):
    loaded = VQGAN.from_state_dict(vq.state_dict() | {"quantize.codebook_used": torch.zeros(9)})
    assert loaded.config == SMALL
    torch.testing.assert_close(loaded.codebook.norm(dim=1), torch.ones(24))
    tokens = torch.randint(24, (2, 2, 3))
    assert torch.equal(loaded.decode(tokens), vq.decode(tokens))
    assert loaded.decode(tokens).shape == (2, 3, 8, 12)


def test_taming_names_keep_the_codebook_unnormalised(vq):
    names = {
        "encoder.conv_blocks.": "encoder.down.",
        "decoder.conv_blocks.0.": "decoder.up.2.",
        "decoder.conv_blocks.1.": "decoder.up.1.",
        "decoder.conv_blocks.2.": "decoder.up.0.",
        ".res.": ".block.",
        "mid.0.": "mid.block_1.",
        "mid.1.": "mid.attn_1.",
        "mid.2.": "mid.block_2.",
    }
    state = {"loss.discriminator.main.0.weight": torch.zeros(3)}
    for key, value in vq.state_dict().items():
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        state[key] = value
    loaded = VQGAN.from_state_dict(state)
    raw = state["quantize.embedding.weight"]
    assert torch.equal(loaded.codebook, raw)
    tokens = torch.randint(24, (2, 2, 2))
    torch.testing.assert_close(loaded.decode(tokens), vq.render(raw[tokens]))
    pixels = torch.rand(2, 3, 8, 8)
    nearest = torch.cdist(loaded.latents(pixels).flatten(1, 2).double(), raw.double()).argmin(-1)
    assert torch.equal(loaded.encode(pixels), nearest)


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
