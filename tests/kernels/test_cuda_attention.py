"""What is particular to attention in CUDA C++: its tiles, copies, splits and refusals."""

import itertools
import random

import pytest
import torch

import lantern_kernels as lk
from lantern_kernels.core import hardware
from lantern_kernels.dispatch import backends
from support.attention import plain, visible
from support.cases import random_parents, scatter
from support.pages import paginate

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def assert_rounded(found, q, k, v, seen, scale):
    """Allows one rounding of each weight and one of the result."""
    q, k, v = (x.double() for x in (q, k, v))
    error = (found.cpu() - plain(q, k, v, seen, scale)).abs()
    size = plain(q, k, v.abs(), seen, scale)
    assert (error <= 1.5 * torch.finfo(found.dtype).eps * size + 1e-6).all()


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed, backend, device, monkeypatch):
    rng = random.Random(seed)
    splits = rng.choice([1, 2, 3, 8])
    monkeypatch.setattr(hardware, "key_splits", lambda *_: splits)
    dtype = rng.choice([torch.float16, torch.bfloat16])
    width = rng.choice([3, 8, 36, 64, 64, 66, 72, 100, 100, 128, 128])
    kv_heads, group = rng.choice([(1, 1), (2, 1), (2, 3), (1, 8)])
    nodes = rng.choice([1, 17, 33, 64, 65, 130, 256])
    queries = min(nodes, rng.choice([1, 9, 17, 70]))
    prefixes = [rng.choice([0, 1, 63, 64, 65, 200]) for _ in range(2)]
    starts = [rng.choice([0, rng.randint(0, prefix + nodes - queries)]) for prefix in prefixes]
    trees = [random_parents(rng, nodes) for _ in range(2)]
    slots = 480
    requests = list(zip(trees, prefixes, starts, strict=True))
    seen = torch.stack([visible(*request, queries, slots) for request in requests])
    q = torch.randn(2, kv_heads * group, queries, width).to(dtype)
    caches = torch.randn(2, 2, kv_heads, slots, width).to(dtype)
    for b, (_, prefix, start) in enumerate(requests):
        caches[:, b, :, :start] = torch.nan
        caches[:, b, :, prefix + nodes :] = torch.nan

    options = {"start": torch.tensor(starts, device=device), "backend": backend}
    stored = caches.to(device)
    if page_size := rng.choice([None, None, 1, 5, 16]):
        stored, table = paginate(stored, page_size)
        options["page_table"] = scatter(table.to(rng.choice([torch.int32, torch.int64])), rng)
    if rng.random() < 0.5:
        stored = stored.transpose(2, 3).contiguous()
        options["layout"] = "NHD"
    found = lk.tree_attention(
        *(scatter(x, rng) for x in (q.to(device), *stored)),
        lk.Tree(torch.tensor(trees, device=device)),
        torch.tensor(prefixes, device=device),
        **options,
    )
    assert found.transpose(1, 2).is_contiguous()
    assert_rounded(found, q, *caches, seen, width**-0.5)


@pytest.mark.parametrize("scale", [0.0, 1e-3, -0.3, 1.0, 40.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_that_rise_or_fall_along_the_cache(scale, dtype, backend, device):
    """The queries' slopes differ, so their sums are rescaled at different tiles, or never."""
    q = torch.zeros(1, 1, 20, 8, dtype=dtype)
    q[..., 0] = torch.arange(-10, 10) / 4
    k, v = torch.randn(2, 1, 1, 620, 8).to(dtype)
    k[..., 0] = torch.arange(620) // 16
    parents = random_parents(random.Random(0), 20)
    inputs = (x.to(device) for x in (q, k, v))
    found = lk.tree_attention(*inputs, lk.Tree(parents), 600, scale=scale, backend=backend)
    assert_rounded(found, q, k, v, visible(parents, 600, 0, 20, 620)[None], scale)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_of_any_size(dtype, splits, backend, device, monkeypatch):
    """Every score is exact, and keys in several tiles tie for the highest."""
    monkeypatch.setattr(hardware, "key_splits", lambda *_: splits)
    q = torch.zeros(1, 1, 20, 8, dtype=dtype)
    q[..., 0] = (-2.0) ** torch.arange(-14, 6)
    k, v = torch.randn(2, 1, 1, 220, 8).to(dtype)
    k[..., 0] = 1 + torch.arange(220) % 70
    parents = random_parents(random.Random(0), 20)
    seen = visible(parents, 200, 0, 20, 220)[None]
    for scale in (2.0**14, 2.0**30, 2.0**110):
        inputs = (x.to(device) for x in (q, k, v))
        found = lk.tree_attention(*inputs, lk.Tree(parents), 200, scale=scale, backend=backend)
        assert_rounded(found, q, k, v, seen, scale)


def test_a_node_has_the_same_bits_beside_any_others(backend, device):
    q = 4 * torch.randn(1, 1, 30, 64, device=device).half()
    k, v = torch.randn(2, 1, 1, 430, 64, device=device).half()
    rest = k, v, lk.Tree.chain(30), 400
    together = lk.tree_attention(q, *rest, backend=backend)
    assert torch.equal(lk.tree_attention(q[:, :, -3:], *rest, backend=backend), together[:, :, -3:])


def test_every_alignment_of_a_cache(backend, device):
    """The stand-in for CUDA ends the process on a misaligned copy."""
    q = torch.randn(1, 1, 2, 16, device=device).half()
    cache = torch.randn(1, 1, 9, 16, device=device).half()
    rest = lk.Tree.chain(2), 7
    expected = lk.tree_attention(q, cache, cache, *rest, backend=backend)
    for offset, pitch in itertools.product([0, 1, 2, 4], [16, 17, 18, 20]):
        memory = cache.new_full((200,), torch.nan)
        moved = memory.as_strided(cache.shape, (0, 0, pitch, 1), offset).copy_(cache)
        assert torch.equal(lk.tree_attention(q, moved, moved, *rest, backend=backend), expected)


@pytest.mark.parametrize(
    ("dtype", "width", "slots", "reason"),
    [
        (torch.float32, 64, 4, "fp16 and bf16, not fp32"),
        (torch.float16, 129, 4, "up to 128 columns, not 129"),
        (torch.float16, 8, 2**30 + 1, "up to 1,073,741,824 slots"),
    ],
)
def test_a_call_that_it_cannot_serve(dtype, width, slots, reason, backend, device):
    q = torch.ones(1, 1, 1, width, dtype=dtype, device=device)
    k = q.expand(-1, -1, slots, -1)
    with pytest.raises(RuntimeError, match=f"cuda back end cannot run .*{reason}.*'triton'"):
        lk.tree_attention(q, k, k, lk.Tree.chain(1), 3, backend=backend)


@pytest.mark.parametrize("operation", ["tree_attention", "proximity_table"])
def test_auto_tries_triton_first(operation, backend):
    order = backends.serving(operation)
    assert order.index("triton") < order.index(backend)
