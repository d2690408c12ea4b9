import random

import pytest
import torch

import lantern_kernels as lk
from support.cases import FLOATS, scatter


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
