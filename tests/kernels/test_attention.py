import random

import pytest
import torch
import torch.nn.functional as F

import lantern_kernels as lk
from support.attention import plain, visible
from support.cases import FLOATS, random_parents, scatter
from support.pages import ENGINES, paginate


def assert_close(found, expected):
    """To the precision of `found`. In fp16, the weights are rounded as well as the result."""
    tolerances = {"atol": 1e-3, "rtol": 1e-3} if found.dtype == torch.float16 else {}
    torch.testing.assert_close(found.float(), expected, equal_nan=True, **tolerances)


@pytest.fixture
def widest(backend):
    """The most precise dtype that the back end takes."""
    return torch.float16 if backend == "cuda" else torch.float32


PROBLEMS = [
    (2, 2, 64, 60, 60, 700, torch.float16),
    (1, 1, 64, 60, 60, 300, torch.bfloat16),
    *((4, 1, 100, 41, 10, 90, dtype) for dtype in FLOATS),
    *((6, 2, 7, 1, 1, 300, dtype) for dtype in FLOATS),
    (1, 1, 256, 256, 256, 3, torch.float16),
    (1, 1, 256, 20, 20, 70, torch.float32),
    (2, 1, 128, 65, 65, 0, torch.float16),
]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "nodes", "queries", "longest", "dtype", "backend"),
    [
        (*problem, backend)
        for problem in PROBLEMS
        for backend in ("reference", "cpu", "triton", "cuda")
        if backend != "cuda" or (problem[2] <= 128 and problem[-1] != torch.float32)
    ],
    indirect=["backend"],
)
def test_error_is_at_most_twice_pytorchs(
    heads, kv_heads, width, nodes, queries, longest, dtype, backend, device
):
    rng = random.Random(nodes)
    torch.manual_seed(nodes)
    slots = longest + nodes + 5
    prefix = [longest, longest // 3]
    start = [longest // 7, 0]
    trees = [random_parents(rng, nodes) for _ in range(2)]
    seen = torch.stack(
        [visible(*x, queries, slots) for x in zip(trees, prefix, start, strict=True)]
    )
    q = torch.randn(2, heads, queries, width).to(device, dtype)
    k, v = torch.randn(2, 2, kv_heads, slots, width).to(device, dtype)
    for b in range(2):
        for x in (k, v):
            x[b, :, : start[b]] = x[b, :, prefix[b] + nodes :] = torch.nan
    found = lk.tree_attention(
        *(scatter(x, rng) for x in (q, k, v)),
        lk.Tree(torch.tensor(trees, device=device)),
        torch.tensor(prefix, device=device, dtype=torch.int32),
        start=torch.tensor(start, device=device),
        backend=backend,
    )
    seen = seen.to(device)
    scale = width**-0.5
    exact = plain(q.double(), k.double(), v.double(), seen, scale)
    assert found.dtype == dtype
    assert (found - exact).abs().max() <= 2 * (plain(q, k, v, seen, scale) - exact).abs().max()


@pytest.mark.parametrize(("width", "size"), [(128, None), (100, 16)])
@pytest.mark.triton
def test_the_tiles_of_gpus_before_sm_90(width, size, device, monkeypatch):
    monkeypatch.setattr("lantern_kernels.triton.launch.capability", lambda device: 80)
    torch.manual_seed(0)
    parents = random_parents(random.Random(2), 40)
    options = {"backend": "triton"}
    q = torch.randn(1, 1, 40, width).half()
    caches = torch.randn(2, 1, 1, 320, width).half()
    seen = visible(parents, 270, 0, 40, 320)[None]
    expected = plain(q.double(), *caches.double(), seen, width**-0.5)
    caches = caches.to(device)
    if size:
        caches, options["page_table"] = paginate(caches, size)
    found = lk.tree_attention(q.to(device), *caches, lk.Tree(parents), 270, **options)
    torch.testing.assert_close(found.cpu().double(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("nodes", [5, 32, 33, 64, 65])
def test_weights_of_a_node_at_the_edge_of_a_mask_word(nodes, backend, widest, device):
    parents = [-1, 0, 0, 1] + [3] * (nodes - 5) + [2]
    v = torch.eye(nodes + 2, device=device, dtype=widest)[None, None]
    q = v.new_zeros(1, 1, nodes, nodes + 2)
    out = lk.tree_attention(q, v, v, lk.Tree(parents), 2, backend=backend)
    fifth = torch.tensor(0.2, dtype=widest).item()
    expected = [fifth, fifth, fifth, 0, fifth] + [0] * (nodes - 4) + [fifth]
    assert out[0, 0, -1].tolist() == pytest.approx(expected)


def test_a_chain_is_causal_attention(backend, widest, device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 20, 16, device=device).to(widest)
    expected = F.scaled_dot_product_attention(
        *(x[:, :, 3:].float() for x in (q, k, v)), is_causal=True, scale=0.1
    )
    found = lk.tree_attention(
        q[:, :, 12:], k, v, lk.Tree.chain(8), 12, start=3, scale=0.1, backend=backend
    )
    assert_close(found, expected[:, :, -8:])


@pytest.mark.parametrize("slots", [8, 600])
def test_lengths_that_do_not_fit(slots, backend, widest, device):
    prefix = torch.tensor([slots - 3, slots - 2, -1, 2**63 - 1, -(2**63), 2, 2], device=device)
    start = torch.tensor([0, 0, 0, 0, 0, 2**63 - 1, -(2**63)], device=device)
    q = torch.ones(7, 1, 3, 4, device=device, dtype=widest)
    k = q.new_ones(7, 1, slots, 4)
    tree = lk.Tree.chain(3)
    out = lk.tree_attention(q, k, k, tree, prefix, start=start, backend=backend)
    assert out[1:5].isnan().all()
    torch.testing.assert_close(out[[0, 5, 6]], q[:3])
    with pytest.raises(ValueError, match="slots"):
        lk.tree_attention(q, k, k, tree, slots - 2, backend=backend)


def test_a_left_padded_prefill(backend, widest, device):
    v = torch.tensor([100.0, 1, 1], device=device, dtype=widest).view(1, 1, 3, 1)
    out = lk.tree_attention(0 * v, 0 * v, v, lk.Tree.chain(3), 0, start=1, backend=backend)
    assert out.flatten().tolist() == [100, 1, 1]


@pytest.mark.parametrize("size", [None, 3])
def test_slots_before_start_reach_only_their_own_node(size, backend, widest, device):
    torch.manual_seed(0)
    parents = random_parents(random.Random(0), 70)
    prefix = 290
    start = [291, 327, 400]
    q = torch.randn(3, 2, 66, 8).to(widest)
    k, v = torch.randn(2, 3, 1, 360, 8).to(widest)
    seen = torch.stack([visible(parents, prefix, first, 66, 360) for first in start])
    expected = plain(q.float(), k.float(), v.float(), seen, 8**-0.5)
    k[1, :, :327] = v[1, :, 300] = expected[1, :, 6] = torch.nan
    caches = torch.stack([k, v]).to(device)
    options = {"backend": backend}
    if size:
        caches, options["page_table"] = paginate(caches, size)
    start = torch.tensor(start, device=device)
    found = lk.tree_attention(
        q.to(device), *caches, lk.Tree(parents), prefix, start=start, **options
    )
    assert_close(found.cpu(), expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_paged_caches_of_serving_engines(engine, backend, device):
    torch.manual_seed(0)
    size, layout, store, split = ENGINES[engine]
    parents = random_parents(random.Random(1), 37)
    prefix = [290, 100]
    start = [0, 53]
    q = torch.randn(2, 4, 20, 24).half()
    caches = torch.randn(2, 2, 2, 336, 24).half()
    seen = torch.stack([visible(parents, *x, 20, 336) for x in zip(prefix, start, strict=True)])
    expected = plain(q.double(), *caches.double(), seen, 24**-0.5)
    caches[:, 1, :, :53] = caches[:, 1, :, 137:] = torch.nan
    pages, table = paginate(caches.to(device), size)
    table[1, : 53 // size] = -1
    table[1, 136 // size + 1 :] = 2**31 - 1  # unused
    found = lk.tree_attention(
        q.to(device),
        *split(store(pages)),
        lk.Tree(parents),
        torch.tensor(prefix, device=device),
        start=torch.tensor(start, device=device),
        page_table=table.int(),
        layout=layout,
        backend=backend,
    )
    torch.testing.assert_close(found.cpu().double(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("columns", [5, 90])
def test_a_page_that_does_not_exist_spoils_only_its_request(columns, backend, widest, device):
    q = torch.ones(6, 1, 3, 4, device=device, dtype=widest)
    k = q.new_ones(2, 1, 7, 4)
    table = torch.zeros(columns, 6, dtype=torch.int64, device=device).T
    table[1, 0] = 2
    table[2, -1] = -1
    table[3, 2] = 2**32
    table[4, 1] = -(2**63)
    prefix = torch.tensor([7 * columns - 3] * 5 + [7 * columns - 2], device=device)
    options = {"page_table": table, "backend": backend}
    out = lk.tree_attention(q, k, k, lk.Tree.chain(3), prefix, **options)
    torch.testing.assert_close(out[0], q[0])
    assert out[1:].isnan().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": torch.ones(1)}, "scale must be a number, not Tensor"),
        ({"layout": "nhd"}, "layout must be 'HND' or 'NHD'"),
        ({"page_table": None}, "a cache of pages needs page_table"),
        ({"page_table": torch.zeros(1, 2)}, "page_table must be torch.int64 or torch.int32"),
        ({"page_table": torch.zeros(2).long()}, "page_table must have shape"),
        ({"page_table": torch.zeros(2, 2).long()}, "page_table must have shape"),
        ({"page_table": torch.zeros(1, 1).long()}, "pass the cache's 4 slots"),
        ({"layout": "NHD"}, "2 heads must be a multiple of k's 4"),
    ],
)
def test_bad_arguments(options, message):
    q = torch.ones(1, 2, 3, 8)
    k = torch.ones(5, 2, 4, 8)
    options = {"page_table": torch.zeros(1, 2).long()} | options
    with pytest.raises((TypeError, ValueError), match=message):
        lk.tree_attention(q, k, k, lk.Tree.chain(3), 2, **options)
