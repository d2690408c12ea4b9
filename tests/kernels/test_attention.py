import random

import pytest
import torch
import torch.nn.functional as F

import lantern_kernels as lk
from support.cases import FLOATS, random_parents, scatter


def visible(parents, prefix, start, queries, slots):
    """bool [M,S] for one request, by walking up from each node."""
    seen = torch.zeros(len(parents), slots, dtype=torch.bool)
    seen[:, start:prefix] = True
    for node in range(len(parents)):
        above = node
        while above >= 0:
            seen[node, prefix + above] = True
            above = parents[above]
    return seen[-queries:]


def plain(q, k, v, seen, scale):
    k, v = (x.nan_to_num(0).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q @ k.mT * scale).masked_fill(~seen[:, None], -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "nodes", "queries", "longest"),
    [(2, 2, 64, 60, 60, 700), (4, 1, 100, 41, 10, 90), (6, 2, 7, 1, 1, 300),
     (1, 1, 256, 256, 256, 3),
     (2, 1, 128, 65, 65, 0)],
)  # fmt: skip
def test_error_is_at_most_twice_pytorchs(
    heads, kv_heads, width, nodes, queries, longest, dtype, fused_or_reference, device
):
    rng = random.Random(nodes)
    torch.manual_seed(nodes)
    slots, prefix, start = longest + nodes + 5, [longest, longest // 3], [longest // 7, 0]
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
        backend=fused_or_reference,
    )
    seen, scale = seen.to(device), width**-0.5
    exact = plain(q.double(), k.double(), v.double(), seen, scale)
    assert found.dtype == dtype
    assert (found - exact).abs().max() <= 2 * (plain(q, k, v, seen, scale) - exact).abs().max()


@pytest.mark.parametrize("nodes", [5, 32, 33, 64, 65])
def test_weights_of_a_node_at_the_edge_of_a_mask_word(nodes, fused_or_reference, device):
    parents = [-1, 0, 0, 1] + [3] * (nodes - 5) + [2]
    v = torch.eye(nodes + 2, device=device)[None, None]
    q = torch.zeros(1, 1, nodes, nodes + 2, device=device)
    out = lk.tree_attention(q, v, v, lk.Tree(parents), 2, backend=fused_or_reference)
    assert out[0, 0, -1].tolist() == pytest.approx(
        [0.2, 0.2, 0.2, 0, 0.2] + [0] * (nodes - 4) + [0.2]
    )


def test_a_chain_is_causal_attention(fused_or_reference, device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 20, 16, device=device)
    expected = F.scaled_dot_product_attention(
        q[:, :, 3:], k[:, :, 3:], v[:, :, 3:], is_causal=True, scale=0.1
    )
    found = lk.tree_attention(
        q[:, :, 12:], k, v, lk.Tree.chain(8), 12, start=3, scale=0.1, backend=fused_or_reference
    )
    torch.testing.assert_close(found, expected[:, :, -8:])


@pytest.mark.parametrize("slots", [8, 600])
def test_lengths_that_do_not_fit(slots, fused_or_reference, device):
    prefix = torch.tensor([slots - 3, slots - 2, -1, 2**63 - 1, -(2**63), 2, 2], device=device)
    start = torch.tensor([0, 0, 0, 0, 0, 2**63 - 1, -(2**63)], device=device)
    q, k = torch.ones(7, 1, 3, 4, device=device), torch.ones(7, 1, slots, 4, device=device)
    tree = lk.Tree.chain(3)
    out = lk.tree_attention(q, k, k, tree, prefix, start=start, backend=fused_or_reference)
    assert out[1:5].isnan().all()
    torch.testing.assert_close(out[[0, 5, 6]], q[:3])
    with pytest.raises(ValueError, match="slots"):
        lk.tree_attention(q, k, k, tree, slots - 2, backend=fused_or_reference)


@pytest.mark.parametrize("word", [0, -1, 0x7FB5C3A96E1D8400 ^ 512, 1])
def test_split_counters_need_no_zeroing(word, backend, device, monkeypatch):
    """Fresh memory is filled with a chosen word, here and in `verify`'s block per node."""
    torch.manual_seed(0)
    q, k = torch.randn(1, 1, 3, 16, device=device), torch.randn(1, 1, 900, 16, device=device)
    tree, tokens = lk.Tree.chain(3), q[0].argmax(-1).roll(1, 1)
    expected = lk.tree_attention(q, k, k, tree, 800, backend="reference")

    def filling(make):
        def fill(*args, **options):
            made = make(*args, **options)
            return made.fill_(word) if made.dtype == torch.int64 else made

        return fill

    monkeypatch.setattr(torch, "empty", filling(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", filling(torch.Tensor.new_empty))
    assert lk.verify(q[0], tokens, temperature=0, backend=backend).length.item() == 3
    if backend == "triton":
        torch.testing.assert_close(lk.tree_attention(q, k, k, tree, 800, backend=backend), expected)
