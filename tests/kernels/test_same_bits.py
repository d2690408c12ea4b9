"""On the `cpu` back end, a node's attention has the bits that plain decoding would give it."""

import random

import pytest
import torch

import lantern_kernels as lk

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ONE = lk.Tree.chain(1)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def in_pages(cache, size):
    """[B,H,S,D] as shuffled pages [pages,H,size,D] for each of k and v, and their table."""
    pages = cache.unflatten(3, (-1, size)).movedim(3, 2)  # [2,B,P,H,size,D]
    order = torch.randperm(pages.shape[1] * pages.shape[2])
    return pages.flatten(1, 2)[:, order], order.argsort().view(pages.shape[1:3])


@pytest.mark.parametrize("seed", range(24))
def test_any_tree_batch_padding_paging_and_threads(seed, each_set, set_threads):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = DTYPES[seed % 3]
    width = rng.choice([1, 3, 7, 16, 22, 64, 100, 129, 256])
    kv_heads = rng.randint(1, 2)
    heads = kv_heads * rng.choice([1, 1, 3, 7])
    nodes = rng.choice([2, 5, 33, 70])
    queries = rng.choice([nodes, rng.randint(1, nodes)])
    reach = rng.choice([2, 4, nodes])  # a small one makes deep trees
    trees = [[-1, *(rng.randrange(max(0, n - reach), n) for n in range(1, nodes))] for _ in "abc"]
    starts = [rng.randrange(40) for _ in trees]
    roots = [start + rng.choice([0, 30, rng.randrange(130)]) for start in starts]
    q = (3 * torch.randn(3, heads, queries, width)).to(dtype)
    cache = torch.randn(2, 3, kv_heads, 240, width).to(dtype)
    pages, table = in_pages(cache, rng.choice([1, 5, 16]))

    for _ in each_set():
        set_threads(1)
        plain = torch.empty_like(q)
        for b, parents in enumerate(trees):
            for m in range(queries):
                path = [roots[b] + node for node in path_to(nodes - queries + m, parents)]
                slots = [*range(starts[b], roots[b]), *path]
                k, v = cache[:, b : b + 1, :, slots]
                query = q[b : b + 1, :, m : m + 1]
                alone = lk.tree_attention(query, k, v, ONE, len(slots) - 1, backend="cpu")
                plain[b, :, m] = alone[0, :, 0]
        assert plain.isfinite().all()

        set_threads(rng.randint(1, 3))
        places = (lk.Tree(trees), torch.tensor(roots))
        options = {"start": torch.tensor(starts), "backend": "cpu"}
        strided = cache.mT.contiguous().mT
        assert torch.equal(lk.tree_attention(q, *cache, *places, **options), plain)
        assert torch.equal(lk.tree_attention(q, *strided, *places, **options), plain)
        assert torch.equal(
            lk.tree_attention(q, *pages, *places, page_table=table, **options), plain
        )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_right_and_the_same_in_any_batch(approximate, set_threads):
    x = torch.linspace(-9, 9, 1001 * 37).view(1001, 37)
    set_threads(3)
    found = lk.nn.gelu(x, approximate=approximate, backend="cpu")
    exact = torch.nn.functional.gelu(x.double(), approximate=approximate)
    torch.testing.assert_close(found.double(), exact, rtol=3e-7, atol=5e-7)
    assert torch.equal(found, torch.stack([lk.nn.gelu(row, approximate=approximate) for row in x]))
