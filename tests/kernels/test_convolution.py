"""A pixel decoder's convolution, against sums over the taps in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lantern_kernels.cpu import extension
from lantern_kernels.nn import conv3x3


def by_definition(x, weight, bias, norm, upsample, residual):
    x = x.double()
    if norm is not None:
        groups = x.reshape(len(x), norm.num_groups, -1)
        centered = groups - groups.mean(2, keepdim=True)
        x = (centered / (centered.square().mean(2, keepdim=True) + norm.eps).sqrt()).view(x.shape)
        x = x * norm.weight[:, None, None] + norm.bias[:, None, None]
        x = x * x.sigmoid()
    if upsample:
        x = x.repeat_interleave(2, 2).repeat_interleave(2, 3)
    height, width = x.shape[2:]
    padded = F.pad(x, (1, 1, 1, 1))
    out = 0 if bias is None else bias[:, None, None]
    for i in range(3):
        for j in range(3):
            window = padded[:, :, i : i + height, j : j + width]
            out = out + torch.einsum("bchw,kc->bkhw", window, weight[:, :, i, j].double())
    return out if residual is None else out + residual


def example(seed):
    """Sizes that leave parts of tiles, vectors, panels and blocks, and both memory formats."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    groups = choose([1, 3, 8])
    inputs = groups * choose([2, 4, 5])
    outputs = choose([1, 3, 16, 37])
    upsample = choose([False, False, True])
    x = torch.randn(choose([1, 3]), inputs, choose([1, 7, 24, 30]), choose([2, 23, 28]))
    if choose([False, True]):
        x = x.contiguous(memory_format=torch.channels_last)
    norm = nn.GroupNorm(groups, inputs, 1e-3).requires_grad_(False)
    norm.weight.normal_()
    norm.bias.normal_()
    size = [(1 + upsample) * side for side in x.shape[2:]]
    return {
        "x": x,
        "weight": torch.randn(outputs, inputs, 3, 3) / (3 * inputs**0.5),
        "bias": choose([None, torch.randn(2 * outputs)[::2]]),
        "norm": choose([None, norm]),
        "upsample": upsample,
        "residual": choose([None, torch.randn(len(x), outputs, *size)]),
    }


@pytest.fixture(params=["reference", *extension.libraries()])
def implementation(request):
    """A back end's name. The cpu back end comes once for each instruction set."""
    if request.param != "reference":
        extension.use(request.param)
    yield "reference" if request.param == "reference" else "cpu"
    extension.use(extension.instruction_set())


def test_equals_the_definition(implementation):
    for seed in range(60):
        arguments = example(seed)
        found = conv3x3(**arguments, backend=implementation)
        torch.testing.assert_close(found.double(), by_definition(**arguments), atol=2e-5, rtol=0)


def test_a_norm_keeps_its_digits_under_a_large_mean():
    arguments = example(0) | {"norm": None, "residual": None}
    arguments["x"] = arguments["x"] + 300
    arguments["norm"] = nn.GroupNorm(1, arguments["x"].shape[1]).requires_grad_(False)
    found = conv3x3(**arguments, backend="cpu")
    torch.testing.assert_close(found.double(), by_definition(**arguments), atol=1e-4, rtol=0)


def test_bits_follow_neither_the_batch_nor_the_threads():
    torch.manual_seed(0)
    x = torch.randn(3, 64, 30, 22)
    weight = torch.randn(64, 64, 3, 3)
    norm = nn.GroupNorm(8, 64).requires_grad_(False)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = conv3x3(x[2:], weight, norm=norm, backend="cpu")
        torch.set_num_threads(2)
        assert torch.equal(conv3x3(x, weight, norm=norm, backend="cpu")[2:], alone)
    finally:
        torch.set_num_threads(threads)


def test_a_gradient_and_other_dtypes_run_in_torch():
    x = torch.randn(1, 2, 4, 4)
    weight = torch.randn(3, 2, 3, 3, requires_grad=True)
    (found,) = torch.autograd.grad(conv3x3(x, weight).square().sum(), weight)
    (expected,) = torch.autograd.grad(F.conv2d(x, weight, padding=1).square().sum(), weight)
    torch.testing.assert_close(found, expected)
    x = x.bfloat16()
    weight = weight.detach().bfloat16()
    assert torch.equal(conv3x3(x, weight), F.conv2d(x, weight, padding=1))
    with pytest.raises(NotImplementedError, match="fp32"):
        conv3x3(x, weight, backend="cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(4, 5, 5)),
        ("weight", torch.zeros(2, 4, 1, 1)),
        ("weight", torch.zeros(2, 3, 3, 3)),
        ("bias", torch.zeros(4)),
        ("residual", torch.zeros(1, 2, 5, 4)),
        ("norm", nn.GroupNorm(2, 8)),
    ],
)
def test_a_wrong_shape_is_named(name, value):
    arguments = {"x": torch.zeros(1, 4, 5, 5), "weight": torch.zeros(2, 4, 3, 3), name: value}
    with pytest.raises(ValueError, match=f"^{name}"):
        conv3x3(**arguments)
