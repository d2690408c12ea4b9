"""`proximity_table` beside PyTorch, and on a CPU beside faiss if it is installed."""

import pytest
import torch

import lantern_kernels as lk

K = 1000


def cdist_and_topk(codes):
    parts = codes.split(max(1, 2**31 // len(codes)) if codes.is_cuda else 1024)
    return torch.cat([torch.cdist(x, codes).topk(K + 1, largest=False).indices for x in parts])


def faiss_knn(codes):
    """An exact search, as ours is."""
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    return faiss.knn(codes.numpy(), codes.numpy(), K + 1)[1]


PEERS = {"cdist and topk": cdist_and_topk, "faiss": faiss_knn}


@pytest.mark.parametrize("team", [1, 2], ids=["1 thread", "2 threads"])
@pytest.mark.parametrize("method", ["cuda", "triton", "cpu", *PEERS])
@pytest.mark.parametrize("shape", [(16384, 8), (8192, 256), (131072, 256)], ids=str)
def test_proximity(shape, method, team, timed, usable, threads, device):
    on_cpu = device.type == "cpu"
    if on_cpu and shape[0] > 16384:
        pytest.skip("needs a CUDA GPU")
    if not on_cpu and (team > 1 or method == "faiss"):
        pytest.skip("is for a CPU")
    if method not in PEERS:
        usable(method)
    build = PEERS.get(method, lambda codes: lk.proximity_table(codes, K, backend=method))
    codes = torch.randn(shape, device=device)
    threads(team)
    row = f"{method}, {team} thread{'s' * (team > 1)}" if on_cpu else method
    timed([lambda: build(codes)], f"proximity_table: k = {K}", row, f"{shape[0]:,}×{shape[1]}")
