"""What is particular to the proximity table in CUDA C++: its blocks, slabs and selection."""

import random
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lantern_kernels as lk
from lantern_kernels.core.checks import MAX_VOCABULARY
from lantern_kernels.cuda import extension, proximity
from support.cases import FLOATS, scatter

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def by_sorting(codes, k):
    """For codes of integers, whose distances are exact."""
    distances = (codes.double()[:, None] - codes.double()).square().sum(-1)
    return distances.fill_diagonal_(torch.inf).argsort(stable=True)[:, :k].tolist()


@pytest.mark.parametrize(
    ("count", "dims", "k"), [(65, 16, 64), (128, 17, 5), (129, 4, 65), (200, 35, 129)]
)
def test_blocks_and_slabs_that_are_not_full(count, dims, k, backend, device, monkeypatch):
    monkeypatch.setattr(proximity, "SCRATCH_BYTES", 1)
    rng = random.Random(count)
    codes = torch.randint(-9, 10, (count, dims))
    stored = scatter(codes.to(device, rng.choice(FLOATS)), rng)
    assert lk.proximity_table(stored, k, backend=backend).tolist() == by_sorting(codes, k)


@pytest.mark.parametrize("kinds", [1, 3])
def test_more_ties_for_last_place_than_there_is_room_for(kinds, backend, device):
    codes = torch.randint(kinds, (130, 1)).float()
    table = lk.proximity_table(codes.to(device), 60, backend=backend)
    assert table.tolist() == by_sorting(codes, 60)


def replace_launch(monkeypatch, launch):
    monkeypatch.setattr(extension, "module", lambda: types.SimpleNamespace(proximity_table=launch))


@pytest.mark.parametrize(
    ("count", "spread", "k"), [(4097, 40, 4096), (9000, 3, 2049), (MAX_VOCABULARY, 300, 1000)]
)
def test_the_last_rows_of_a_large_table(count, spread, k, backend, device, monkeypatch):
    """A whole table would take too long on a CPU."""
    usual = extension.module().proximity_table

    def launch(first, rows, *rest):
        if first + rows == count:
            usual(count - 3, 3, *rest)

    replace_launch(monkeypatch, launch)
    codes = torch.randint(spread, (count, 2))
    table = lk.proximity_table(codes.to(device, torch.float32), k, backend=backend)
    distances = (codes[-3:, None] - codes).square().sum(-1)
    distances[:, -3:].fill_diagonal_(2**40)
    assert table[-3:].tolist() == distances.argsort(stable=True)[:, :k].tolist()


class Allocations(TorchDispatchMode):
    """Keeps every result, so that no address serves twice."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.storages[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("count", [16384, 131072, MAX_VOCABULARY])
def test_scratch_is_at_most_256_mb(count, metric, backend, device, monkeypatch):
    replace_launch(monkeypatch, lambda *_: None)
    codes = torch.ones(1, 128, device=device).expand(count, -1)
    with Allocations() as allocations:
        table = lk.proximity_table(codes, 10, metric=metric, backend=backend)
    allocated = sum(storage.nbytes() for storage in allocations.storages.values())
    assert 0 < allocated - table.nbytes <= 256e6
