"""Packed products against float64, in every instruction set."""

import itertools
import math

import pytest
import torch

from lantern_kernels.nn import PackedWeight, linear, pack

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
DTYPES = [torch.int16, *FLOATS]
# Rows, outputs and inputs: none of each, every tile and every end, and several blocks of rows.
SIZES = [(0, 3, 5), (2, 0, 5), (2, 3, 0), (1, 1, 1), (200, 19, 33), (2, 70, 768)]
SIZES += [(rows, 24 + rows, 30 + rows) for rows in range(1, 14)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def activations(dtype):
    return torch.float32 if dtype == torch.int16 else dtype


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_packs_as_the_reference_does(dtype, each_set):
    for (_, outputs, inputs), stored in itertools.product(SIZES, FLOATS):
        weight = torch.randn(inputs, outputs).to(stored).T
        expected = pack(weight, dtype, backend="reference")
        for _ in each_set():
            found = pack(weight, dtype, backend="cpu")
            torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0)
        if dtype == torch.int16:
            error = (found.unpack() - weight.float()).abs()
            assert (error <= 0.51 * found.scales[:, None]).all()
        else:
            assert torch.equal(found.unpack(), weight.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_product_is_right(dtype, each_set):
    floats = activations(dtype)
    for rows, outputs, inputs in SIZES:
        x = torch.randn(1, rows, 2 * inputs).to(floats)[..., ::2]
        weight = torch.randn(outputs, inputs).to(floats)
        bias = torch.randn(2 * outputs).to(floats)[::2] if rows % 2 else None
        exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
        norms = x.double().norm(dim=-1, keepdim=True) * weight.double().norm(dim=-1)
        allowed = 1e-6 + norms * (5e-5 if dtype == torch.int16 else 3e-7)
        packed = pack(weight, dtype)
        for _ in each_set():
            sums = linear(x, packed, bias, out_dtype=torch.float32, backend="cpu")
            assert sums.dtype == torch.float32 and sums.shape == exact.shape
            assert ((sums - exact).abs() <= allowed).all(), (rows, outputs, inputs)
            assert torch.equal(linear(x, packed, bias, backend="cpu"), sums.to(floats))


def worst_rows(inputs):
    """Rows whose rounding all goes one way, or whose scale is at an end of fp32's range."""
    ones = torch.ones(inputs)
    rows = [ones * size for size in (1, 3e38, 1e-30, 1e-44)]
    for count in {1, 2, 3, 4, 5, inputs // 2, inputs - 1} - {0}:
        rows.append(ones * (torch.arange(inputs) < count))
    for half_a_unit in (0.501 / 65535, 0.501 / 32767, 0.6 / 32767):
        rows.append(torch.where(torch.arange(inputs) < 4, 0.5, half_a_unit))
    rows.append(ones * (-1) ** torch.arange(inputs))
    return torch.stack(rows)


# At 1,280 and 4,096 inputs, equal entries scaled to the full norms would round up, and overflow.
@pytest.mark.parametrize("inputs", [1, 4, 5, 1280, 4096, 11008, 300_001])
def test_no_input_overflows_a_sum(inputs, each_set):
    """A row against itself, or its opposite, is where Cauchy-Schwarz is an equality."""
    rows = worst_rows(inputs)
    x = torch.cat([rows, -rows])
    for _ in each_set():
        packed = pack(rows, torch.int16)
        integers = packed._replace(scales=torch.ones(len(rows)))
        weight = integers.unpack().double()
        assert weight.norm(dim=1).max() < 65535 and (weight * rows >= 0).all()
        # With tiny scales no result leaves fp32's range, and a sum that wrapped would change sign.
        found = linear(x, packed._replace(scales=integers.scales * 2**-30), backend="cpu").double()
        exact = x.double() @ weight.T * 2**-30
        norms = x.double().norm(dim=1, keepdim=True) * weight.norm(dim=1) * 2**-30
        allowed = norms * (math.sqrt(inputs) + 1) / 32767 + 1e-38
        assert ((found - exact).abs() <= allowed).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_give_nan_in_int16_and_spoil_nothing_else(bad, each_set):
    x = torch.randn(3, 40)
    weight = torch.randn(5, 40)
    x[2] = 0
    weight[4] = 0
    for _ in each_set():
        expected = linear(x, pack(weight, torch.int16))
        assert not expected[2].any() and not expected[:, 4].any()
        expected[1] = torch.nan
        expected[:, 3] = torch.nan
        for column in (0, 17, 39):
            spoilt = [x.clone(), weight.clone()]
            spoilt[0][1, column] = bad
            spoilt[1][3, column] = bad
            found = linear(spoilt[0], pack(spoilt[1], torch.int16))
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_depends_on_no_other_row_and_no_thread(dtype, each_set, set_threads):
    x = torch.randn(130, 300).to(activations(dtype))
    packed = pack(torch.randn(200, 300), dtype)
    for _ in each_set():
        alone = torch.stack([linear(row, packed) for row in x])
        for rows, threads in ((2, 1), (3, 1), (5, 1), (12, 2), (130, 3)):
            set_threads(threads)
            assert torch.equal(linear(x[:rows], packed), alone[:rows])
        set_threads(1)


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16])
def test_a_gradient_passes_through_a_packed_weight(dtype):
    packed = pack(torch.randn(7, 9), dtype)
    x = torch.randn(2, 9).to(packed.dtype).requires_grad_()
    linear(x, packed, out_dtype=torch.float32)[:, 3].sum().backward()
    assert torch.equal(x.grad, packed.unpack()[3].expand(2, -1))


def test_panels_that_do_not_fit_are_refused():
    panels, scales, shape = pack(torch.ones(40, 20), torch.int16)
    misfits = [
        PackedWeight(panels[:, :2], scales, shape),
        PackedWeight(panels[:, :, :2], scales, shape),
        PackedWeight(panels[:, :1].expand_as(panels), scales, shape),
        PackedWeight(panels, scales[:30], shape),
        PackedWeight(panels.float(), scales, shape),
    ]
    for weight in misfits:
        with pytest.raises(RuntimeError, match="do not fit"):
            linear(torch.ones(20), weight)
