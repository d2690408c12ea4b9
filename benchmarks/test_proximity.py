import pytest
import torch

import lantern_kernels as lk


def cdist_and_topk(codes, k):
    parts = codes.split(max(1, 2**31 // len(codes)) if codes.is_cuda else 1024)
    return torch.cat([torch.cdist(x, codes).topk(k + 1, largest=False).indices for x in parts])


@pytest.mark.parametrize("method", [lk.proximity_table, cdist_and_topk])
@pytest.mark.parametrize("shape", [(16384, 8), (8192, 256), (131072, 256)], ids=str)
def test_proximity(shape, method, timed, device):
    if device.type == "cpu" and shape[0] > 16384:
        pytest.skip("needs a CUDA GPU")
    codes = torch.randn(shape, device=device)
    column = f"{shape[0]:,}×{shape[1]}"
    timed([lambda: method(codes, 1000)], "proximity_table: k = 1000", method.__name__, column)
