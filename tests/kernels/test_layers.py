"""The layer operations against float64."""

import itertools
import math

import pytest
import torch

from lantern_kernels.nn import HeadNorms, Rotary, Rotation, add_norm, gelu, linear, pack, swiglu

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["reference", "triton", "cpu"])
def on(request, device):
    """A back end, and a device that it serves."""
    torch.manual_seed(0)
    return request.param, torch.device("cpu") if request.param == "cpu" else device


def random(*shape, dtype=torch.float32, device="cpu", strided=False):
    """When strided, it has an offset, and NaN between its elements."""
    values = torch.randn(shape).to(device, dtype)
    if not strided:
        return values
    wide = torch.full([2 * size + 1 for size in shape], torch.nan, dtype=dtype, device=device)
    return wide[(slice(1, None, 2),) * len(shape)].copy_(values)


def assert_rounded(found, exact, dtype, atol=2e-6):
    """Within two roundings to `dtype`, beyond fp32's own error."""
    assert found.dtype == dtype
    rtol = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(found.cpu().double(), exact.cpu(), rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "strided"), [((2, 3, 100), True), ((1,), False), ((2, 1280), False), ((0, 8), False)]
)
def test_add_norm(shape, strided, dtype, on):
    backend, device = on
    options = {"dtype": dtype, "device": device, "strided": strided}
    x, change, weight = (random(*size, **options) for size in (shape, shape, shape[-1:]))
    x *= 300 if shape == (2, 1280) else 1  # its squares would overflow fp16
    before = x.clone()
    for added in (change, None):
        total, normed = add_norm(x, added, weight, 0.01, backend=backend)
        assert_rounded(total, x.double() + (0 if added is None else added.double()), dtype)
        total = total.double()
        exact = total / (total.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight.double()
        assert_rounded(normed, exact, dtype)
    assert torch.equal(x, before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "strided"), [((2, 3, 26), True), ((2,), False), ((2, 2060), False), ((0, 8), False)]
)
def test_swiglu(shape, strided, dtype, on):
    backend, device = on
    x = random(*shape, dtype=dtype, device=device, strided=strided).mul_(3)
    if shape == (2, 2060):
        x[:, 0] = torch.tensor([-1000, 1000])  # exp overflows on one side
    gate, up = x.double().chunk(2, -1)
    assert_rounded(swiglu(x, backend=backend), gate / (1 + (-gate).exp()) * up, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(dtype):
    torch.manual_seed(0)
    sizes = [(0, 3, 5), (2, 0, 5), (2, 3, 0), (1, 1, 1), (400, 19, 33), (2, 70, 768)]
    sizes += [(rows, 16 + rows, 30 + rows) for rows in range(1, 14)]  # each tile, and each end
    for (rows, outputs, inputs), strided in itertools.product(sizes, (False, True)):
        options = {"dtype": dtype, "strided": strided}
        x, weight = random(1, rows, inputs, **options), random(outputs, inputs, **options)
        bias = random(outputs, **options) if strided else None
        exact = (x.double()[..., None, :] * weight.double()).sum(-1)
        exact += 0 if bias is None else bias.double()
        assert_rounded(linear(x, weight, bias, backend="cpu"), exact, dtype, atol=3e-5)
        gaps = torch.cat([weight, torch.full_like(weight, torch.nan)], 1)[:, :inputs]
        assert_rounded(linear(x, gaps, bias, backend="cpu"), exact, dtype, atol=3e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_products_row_depends_on_no_other_row_and_no_thread(dtype):
    torch.manual_seed(0)
    x, weight = random(200, 100, dtype=dtype), random(90, 100, dtype=dtype)
    alone = torch.stack([linear(row, weight, None, backend="cpu") for row in x])
    x[-1] = torch.nan
    threads = torch.get_num_threads()
    try:
        for rows, team in ((2, 1), (5, 1), (12, 2), (200, 3)):
            torch.set_num_threads(team)
            assert torch.equal(
                linear(x[:rows], weight, None, backend="cpu")[:-1], alone[: rows - 1]
            )
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_product_in_fp32_keeps_its_sums(dtype, on):
    backend, device = on
    for rows, outputs, inputs in [(0, 3, 5), (2, 3, 0), (1, 1, 1), (2, 130, 128), (70, 19, 100)]:
        options = {"dtype": dtype, "device": device, "strided": rows == 70}
        x = random(1, rows, inputs, **options)
        weight = random(outputs, inputs, **options)
        bias = random(outputs, **options) if rows != 2 else None
        exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
        found = linear(x, weight, bias, out_dtype=torch.float32, backend=backend)
        assert_rounded(found, exact, torch.float32, atol=3e-5)


def turned(head, position, rotary, weight=None, bias=None):
    """One head [D], a pair at a time."""
    x, half = head.double(), len(head) // 2
    if weight is not None:
        x = x - x.mean()
        x = x / (x.square().mean() + 1e-5).sqrt() * weight.double() + bias.double()
    x, out = x.tolist(), [0.0] * len(head)
    for j, rate in enumerate(rotary.rates.tolist()):
        a, b, steps = j, j + half, position
        if rotary.grid:
            a, b, steps = 2 * j, 2 * j + 1, divmod(position, rotary.grid)[j >= half // 2]
        if position >= 0 or not rotary.grid:
            cos, sin = math.cos(steps * rate), math.sin(steps * rate)
            out[a], out[b] = x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin
    return torch.tensor(out, dtype=torch.float64) * rotary.scale


def check_rotation(on, dtype, grid, heads, kv_heads, width, count, root, depth, normed, slots=7):
    backend, device = on
    options = {"dtype": dtype, "device": device, "strided": normed}
    rows = 2 if root is None else len(root)
    qkv = random(rows, count, (heads + 2 * kv_heads) * width, **options)
    cache = random(rows, 2, 2, kv_heads, slots, width, **options).movedim(0, 2)
    # With rates of a few bits, fp32 holds each angle exactly.
    rotary = Rotary(
        torch.randint(1, 64, (width // 2,)).to(device) / 64, 1.0 if grid else 1.25, grid
    )
    sizes = (heads, heads, kv_heads, kv_heads)
    norms = HeadNorms(*(random(size, width, **options) for size in sizes)) if normed else None
    shift = [-2, 5000, 1, -3, 0, 2][:rows]

    q, expected = torch.empty(rows, heads, count, width).double(), cache.double().cpu()
    for r, m in itertools.product(range(rows), range(count)):
        depths = (
            range(count) if depth is None else depth[r] if isinstance(depth[0], list) else depth
        )
        node, first = len(depths) - count + m, 0 if root is None else root[r]
        position, token = first + depths[node] + shift[r], qkv[r, m].view(-1, width).cpu()
        for h in range(heads):
            q[r, h, m] = turned(
                token[h], position, rotary, *(x[h].cpu() for x in (norms or ())[:2])
            )
        for h in range(kv_heads if 0 <= first + node < slots else 0):
            key = turned(
                token[heads + h], position, rotary, *(x[h].cpu() for x in (norms or ())[2:])
            )
            expected[1, :, r, h, first + node] = torch.stack([key, token[heads + kv_heads + h]])

    indices = (
        None if x is None else torch.tensor(x, device=device).repeat_interleave(2, -1)[..., ::2]
        for x in (shift, root, depth)
    )
    found = Rotation(rotary, *indices).rotate_and_store(qkv, cache, 1, norms, backend=backend)
    assert_rounded(found, q, dtype, atol=4e-6)
    assert_rounded(cache, expected, dtype, atol=4e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grid", [0, 3])
def test_rotation(grid, dtype, on):
    check_rotation(on, dtype, grid, 2, 2, 8, 3, None, None, False)  # a prefix, from position -2
    check_rotation(on, dtype, grid, 6, 2, 100, 2, [1, 3], [[0, 1, 1, 2], [0, 1, 2, 3]], True)
    check_rotation(on, dtype, grid, 1, 1, 4, 1, [6], [0], False)


@pytest.mark.parametrize("slots", [2, 7])
def test_slots_outside_the_cache_are_not_written(slots, on):
    roots = [-3, 5, 7, -100, 9000, 0]
    check_rotation(on, torch.float32, 0, 2, 1, 4, 3, roots, [0, 1, 1, 2], False, slots)


@pytest.mark.parametrize("grid", [0, 3])
def test_any_position_is_harmless(grid, on):
    backend, device = on
    wild = torch.tensor([2**63 - 1, -(2**63), 2**40, -(2**33)], device=device)
    qkv, cache = random(4, 2, 12, device=device), torch.zeros(1, 2, 4, 1, 5, 4, device=device)
    rotation = Rotation(Rotary(torch.ones(2, device=device), grid=grid), wild.flip(0), wild, wild)
    assert rotation.rotate_and_store(qkv, cache, 0, None, backend=backend).isfinite().all()
    assert not cache.any()


def test_gradients_come_from_the_reference():
    torch.manual_seed(0)
    rotation = Rotation(Rotary(torch.rand(2), grid=2), torch.tensor([-1]))

    def block(x, gain, weight, norm):
        x, y = add_norm(x, x.flip(-1), gain, 0.01)
        cache = x.new_empty(1, 2, 1, 1, 3, 4)
        q = rotation.rotate_and_store(linear(y, weight), cache, 0, HeadNorms(*norm))
        return swiglu(x), q, cache

    inputs = [random(*shape).requires_grad_() for shape in ((1, 3, 4), (4,), (12, 4), (4, 1, 4))]
    assert all(x.requires_grad for x in block(*inputs))
    assert torch.autograd.gradcheck(block, [x.double() for x in inputs], fast_mode=True)
    with pytest.raises(RuntimeError, match="no gradient"):
        swiglu(inputs[0], backend="cpu")


def test_shapes_that_would_take_a_kernel_outside_its_tensors_are_refused():
    x, index, rotary = torch.ones(2, 3, 12), torch.zeros(2).long(), Rotary(torch.ones(2))
    cache, store = torch.ones(1, 2, 2, 1, 5, 4), Rotation(rotary, index).rotate_and_store
    calls = [
        lambda: linear(x, torch.ones(5, 11)),
        lambda: linear(x, torch.ones(5, 12), torch.ones(4)),
        lambda: add_norm(x, x[:1], x[0, 0], 0.1),
        lambda: add_norm(x, None, x[0, 0, 1:], 0.1),
        lambda: swiglu(x[..., 1:]),
        lambda: Rotation(rotary, index, index[:1]),
        lambda: Rotation(rotary, index, index, index.expand(3, 2)),
        lambda: Rotation(rotary, index.to("meta")),
        lambda: Rotation(rotary, index, index, index).rotate_and_store(x, cache, 0),
        lambda: store(x, cache, 1),
        lambda: store(x, cache[:, :, :1], 0),
        lambda: store(x, cache[..., :2], 0),
        lambda: store(x[..., :8], cache, 0),
        lambda: store(x, cache, 0, HeadNorms(*torch.ones(4, 2, 4))),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()


X = torch.ones(2, 3, 12)
GAIN = torch.ones(12)
ZEROS = torch.zeros(2).long()
ROTARY = Rotary(torch.ones(2))
CACHE = torch.ones(1, 2, 2, 1, 5, 4)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda: linear([1.0], X[0])),
        ("x", lambda: linear(X.long(), X[0])),
        ("x", lambda: swiglu(torch.tensor(1.0))),
        ("weight", lambda: linear(X, GAIN)),
        ("bias", lambda: linear(X, X[0], 1.0)),
        ("out_dtype", lambda: linear(X, X[0], out_dtype=torch.float16)),
        ("backend", lambda: linear(X.double(), X[0], backend="fast")),
        ("backend", lambda: linear(X.to("meta"), X[0].to("meta"), backend="fast")),
        ("weight", lambda: pack(X)),
        ("weight", lambda: pack(X[0].to("meta"))),
        ("weight", lambda: pack(torch.ones(1, 1).expand(1, 2**24 + 1))),
        ("dtype", lambda: pack(X[0], torch.int8)),
        ("eps", lambda: add_norm(X, None, GAIN, None)),
        ("eps", lambda: add_norm(X, None, GAIN, math.nan)),
        ("approximate", lambda: gelu(X, approximate="erf")),
        ("rotary", lambda: Rotation(GAIN, ZEROS)),
        ("scale", lambda: Rotation(ROTARY._replace(scale=math.inf), ZEROS)),
        ("depth", lambda: Rotation(ROTARY, ZEROS, ZEROS, [0])),
        ("qkv", lambda: Rotation(ROTARY, ZEROS).rotate_and_store(X[0], CACHE, 0)),
        ("layer", lambda: Rotation(ROTARY, ZEROS).rotate_and_store(X, CACHE, 0.0)),
        ("norms", lambda: Rotation(ROTARY, ZEROS).rotate_and_store(X, CACHE, 0, (GAIN,) * 4)),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        call()
