import pytest
import torch

import lantern_kernels as lk


def cdist_and_topk(codes, k):
    parts = codes.split(max(1, 2**31 // len(codes)) if codes.is_cuda else 1024)
    return torch.cat([torch.cdist(x, codes).topk(k + 1, largest=False).indices for x in parts])


@pytest.mark.parametrize("method", ["cuda", "triton", "cpu", "cdist and topk"])
@pytest.mark.parametrize("shape", [(16384, 8), (8192, 256), (131072, 256)], ids=str)
def test_proximity(shape, method, timed, usable, device):
    if device.type == "cpu" and shape[0] > 16384:
        pytest.skip("needs a CUDA GPU")
    codes, peer = torch.randn(shape, device=device), method == "cdist and topk"
    if not peer:
        usable(method)

    def build():
        return (
            cdist_and_topk(codes, 1000) if peer else lk.proximity_table(codes, 1000, backend=method)
        )

    timed([build], "proximity_table: k = 1000", method, f"{shape[0]:,}×{shape[1]}")
