import pytest
import torch
from scipy import stats

import lantern_kernels as lk
from lantern_kernels.reference.uniforms import threefry


@pytest.mark.parametrize(
    ("words", "expected"),  # Random123's known answers: key, counter, result
    [
        ([0, 0, 0, 0], [0x6B200159, 0x99BA4EFE]),
        ([0xFFFFFFFF] * 4, [0x1CB996FC, 0xBB002BE7]),
        ([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_threefry(words, expected):
    assert [int(x) % 2**32 for x in threefry(*torch.tensor(words).int())] == expected


def test_a_row_depends_on_its_seed_and_counter_alone(fused_or_reference, device):
    seeds, counter = torch.tensor([[0, -5, 2**40, 0, 0, 1], [0, 7, 0, 2**32, 1, 0]])
    found = lk.uniforms(seeds.to(device), counter.to(device), 300, backend=fused_or_reference)
    assert len(set(found[:, 0].tolist())) == 6
    for row in range(6):
        alone = lk.uniforms(seeds[row, None], counter[row, None], 9, backend="reference")
        assert torch.equal(found[row, :9].cpu(), alone[0])
    narrow = [x[:2].int().to(device) for x in (seeds, counter)]
    assert torch.equal(lk.uniforms(*narrow, 300, backend=fused_or_reference), found[:2])


def test_uniform_and_unrelated():
    index = torch.arange(2500)
    values = lk.uniforms(index // 50, index % 50, 50).view(50, 50, 50)
    assert values.min() >= 0 and values.max() < 1
    assert stats.kstest(values.flatten(), "uniform").pvalue > 1e-3
    for dim in range(3):
        assert abs(stats.pearsonr(values.flatten(), values.roll(1, dim).flatten())[0]) < 0.012
