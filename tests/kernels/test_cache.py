import random

import pytest
import torch

import lantern_kernels as lk
from support.cases import FLOATS, scatter
from support.pages import ENGINES, paginate


def test_the_accepted_path_moves_up(fused_or_reference, device):
    cache = torch.arange(8.0, 16, device=device)[:, None].repeat(3, 2, 1, 2, 1, 4)
    nodes = torch.tensor([[0, 2, 3, 5, -1, -1]], device=device)
    lk.compact_cache(cache, nodes, 2, backend=fused_or_reference)
    assert (cache.cpu() == torch.tensor([8, 9, 10, 12, 13, 15, 14, 15])[:, None]).all()


@pytest.mark.parametrize("seed", range(12))
def test_any_nodes_and_lengths(seed, fused_or_reference, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    count, slots = rng.choice([1, 7, 256]), rng.choice([5, 20, 300])
    shape = (*rng.choice([(), (2,), (2, 1, 2)]), 3, rng.choice([1, 2]), slots, rng.choice([1, 20]))
    before = torch.randn(shape).to(rng.choice(FLOATS))
    nodes = torch.randint(-2, count + 2, (3, count))
    nodes[0, 0] = 2**63 - 1
    prefix = torch.tensor([1, slots - 3, rng.choice([0, -1, slots, 2**63 - 1, -(2**63)])])
    expected = before.clone()
    for b, root in enumerate(prefix.tolist()):
        for i, node in enumerate(nodes[b].tolist()):
            if min(root, node) >= 0 and root + max(node, i) < slots:
                expected[..., b, :, root + i, :] = before[..., b, :, root + node, :]
    cache, nodes, prefix = (scatter(x.to(device), rng) for x in (before, nodes, prefix))
    lk.compact_cache(cache, nodes, prefix, backend=fused_or_reference)
    assert torch.equal(cache.cpu(), expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_paged_caches_of_serving_engines(engine, fused_or_reference, device):
    torch.manual_seed(0)
    size, layout, store, split = ENGINES[engine]
    dense, nodes = torch.randn(2, 2, 3, 96, 5, device=device), [[0, 2, 3, 40], [0, 9, -1, -1]]
    pages, table = paginate(dense, size)
    for b, (root, path) in enumerate([(46, nodes[0]), (15, nodes[1][:2])]):
        dense[:, b, :, root : root + len(path)] = dense[:, b, :, [root + n for n in path]]
    stored, options = store(pages), {"page_table": table, "layout": layout}
    nodes, prefix = (torch.tensor(x, device=device) for x in (nodes, [46, 15]))
    for cache in split(stored):
        lk.compact_cache(cache, nodes, prefix, **options, backend=fused_or_reference)
    torch.testing.assert_close(
        stored, store(paginate(dense, size)[0]), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ([[2, 0, 1], [3, -1, 4]], [3, 1, 2, 3, 4, 2, 6, 9, 8, 9]),
        ([[2, 5, 1], [2**32 + 3, 3, 4]], [0, 1, 2, 3, 4, 2, 8, 7, 8, 9]),
        ([[-1, 0, -(2**63)], [3, 5, 2**63 - 1]], list(range(10))),
    ],
)
def test_moves_that_need_a_missing_page_are_skipped(table, expected, fused_or_reference, device):
    cache = torch.arange(10.0, device=device).view(5, 1, 2, 1).repeat(3, 2, 1, 2, 1, 4)
    table, nodes = (torch.tensor(x, device=device) for x in (table, [[0, 4, 5, 6], [2, 5, 4, -1]]))
    lk.compact_cache(cache, nodes, 0, page_table=table, backend=fused_or_reference)
    assert (cache.cpu() == torch.tensor(expected).view(5, 1, 2, 1)).all()


def slots(*shape, device):
    """A cache [...,S=6,D=1] whose entries are their slots."""
    return torch.arange(6.0, device=device)[:, None].repeat(*shape, 1, 1)


def test_a_list_of_layers_moves_each_tensor_once(fused_or_reference, device):
    keys, values, wide = (slots(1, heads, device=device) for heads in (2, 2, 3))
    layers = [(keys, values), (keys[:], values), [wide.half()]]
    lk.compact_cache(
        layers, torch.tensor([[0, 2, 3]], device=device), 0, backend=fused_or_reference
    )
    for tensor in (keys, values, layers[2][0]):
        assert (tensor.cpu() == torch.tensor([0, 2, 3, 3, 4, 5])[:, None]).all()


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        (1, [[0, 1, 3, 3, 4, 5], [0, 1, 4, 3, 4, 5]] * 2),
        ([0, 2], [[0, 2, 2, 3, 4, 5], [0, 1, 2, 5, 4, 5]] * 2),
        (
            [0, 2, 1, 1],
            [[0, 2, 2, 3, 4, 5], [0, 1, 2, 5, 4, 5], [0, 1, 3, 3, 4, 5], [0, 1, 4, 3, 4, 5]],
        ),
    ],
)
@pytest.mark.parametrize("paged", [False, True])
def test_both_halves_of_a_guided_batch_move(prefix, expected, paged, fused_or_reference, device):
    cache = slots(4, 1, device=device)
    nodes = torch.tensor([[0, 2], [0, 3]], device=device)
    prefix = prefix if isinstance(prefix, int) else torch.tensor(prefix, device=device)
    table = torch.arange(4, device=device)[:, None] if paged else None
    lk.compact_cache(cache, nodes, prefix, page_table=table, backend=fused_or_reference)
    assert cache.view(4, 6).tolist() == expected


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.expand(2, 1, 1, 6, 1),
        lambda x: x.expand(1, 3, 6, 1),
        lambda x: x.as_strided((1, 2, 4, 1), (6, 2, 1, 1)),
    ],
)
def test_entries_that_share_memory_are_refused(view, fused_or_reference, device):
    memory, sound = slots(1, 1, device=device), slots(1, 1, device=device)
    nodes = torch.tensor([[0, 2, 3]], device=device)
    with pytest.raises(ValueError, match="cache has entries that share memory"):
        lk.compact_cache([sound, view(memory)], nodes, 0, backend=fused_or_reference)
    assert memory.flatten().tolist() == sound.flatten().tolist() == [0, 1, 2, 3, 4, 5]
