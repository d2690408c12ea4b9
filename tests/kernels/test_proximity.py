import numpy as np
import pytest
import torch

import lantern_kernels as lk
from lantern_kernels.core.checks import MAX_VOCABULARY


def by_sorting(distances, k):
    np.fill_diagonal(distances, np.inf)
    return np.argsort(distances, 1, kind="stable")[:, :k].tolist()


def squared(codes):
    return (codes.double()[:, None] - codes.double()).square().sum(-1).numpy()


@pytest.mark.parametrize(("count", "dims", "k"), [(2, 1, 1), (40, 2, 39), (70, 3, 9)])
def test_ties_and_duplicates(count, dims, k, backend, device):
    torch.manual_seed(count)
    codes = torch.randint(3, (dims, count)).half().T
    table = lk.proximity_table(codes.to(device), k, backend=backend)
    assert table.dtype == torch.int32
    assert table.tolist() == by_sorting(squared(codes), k)


def test_a_cluster_far_from_the_origin_in_several_slabs(backend, device, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("lantern_kernels.triton.proximity.SCRATCH_BYTES", 8000)
    torch.manual_seed(0)
    codes = 1000 + torch.randn(50, 5) / 10
    table = lk.proximity_table(codes.to(device), 7, backend=backend)
    assert table.tolist() == by_sorting(squared(codes), 7)


def test_cosine(backend, device):
    torch.manual_seed(1)
    codes = torch.randn(30, 4) * torch.rand(30, 1)
    codes[5] = 0
    unit = torch.nn.functional.normalize(codes.double())
    table = lk.proximity_table(codes.to(device), 29, metric="cosine", backend=backend)
    expected = by_sorting(-(unit @ unit.T).numpy(), 29)
    assert table[:5].tolist() + table[6:].tolist() == expected[:5] + expected[6:]


def test_codes_that_are_not_finite_come_last(backend, device):
    codes = torch.tensor([[torch.nan], [0], [torch.inf], [1]], device=device)
    table = lk.proximity_table(codes, 3, backend=backend)
    assert table.tolist() == [[1, 2, 3], [3, 0, 2], [0, 1, 3], [1, 0, 2]]


def test_cosine_ties_and_zero_codes(backend, device):
    codes = torch.tensor([[0, 0], [2, 0], [0, 3], [0, 0], [-1, 0], [5, 0], [0, -7]]).bfloat16()
    table = lk.proximity_table(codes.to(device), 6, metric="cosine", backend=backend)
    assert table[0].tolist() == [3, 1, 2, 4, 5, 6]
    assert table[1].tolist() == [5, 0, 2, 3, 6, 4]


@pytest.mark.triton
def test_triton_keeps_ids_up_to_the_vocabulary_limit(device):
    from lantern_kernels.triton.proximity import select_kernel

    width = MAX_VOCABULARY
    distances = torch.arange(2.0, width + 2, device=device)[None]
    distances[0, [width - 1, 2**18 + 1, 3]] = 1
    table = torch.zeros(1, 4, dtype=torch.int32, device=device)
    select_kernel[(1,)](table, distances, table.new_empty(1, 32).long(), width, 4, 32, 2**16)
    assert table.tolist() == [[3, 2**18 + 1, width - 1, 0]]


@pytest.mark.triton
def test_selection_when_the_nearest_share_a_few_lanes(device):
    from lantern_kernels.triton.proximity import select_kernel

    torch.manual_seed(2)
    distances = torch.rand(2, 1280, device=device) + 1
    distances[0, ::32] -= 1  # the lanes' minima then give a bound that far too many keys meet
    table = torch.zeros(2, 20, dtype=torch.int32, device=device)
    select_kernel[(2,)](table, distances, table.new_empty(2, 32).long(), 1280, 20, 32, 32)
    assert table.tolist() == distances.argsort(stable=True)[:, :20].tolist()


def test_the_largest_k(device):
    torch.manual_seed(3)
    codes = torch.randint(40, (4200, 2)).float()
    expected = torch.cdist(codes[:50].double(), codes.double()).square().round().numpy()
    assert lk.proximity_table(codes.to(device), 4096)[:50].tolist() == by_sorting(expected, 4096)


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_memory(name, metric, device):
    codes = torch.randn(65536, 8, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    table = lk.proximity_table(codes, 1000, metric=metric, backend=name)
    assert torch.cuda.max_memory_allocated() - before <= table.nbytes + 256e6
