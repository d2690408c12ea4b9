"""What a one-image run does besides its steps, on LlamaGen-B's and VQ-16's shapes."""

import functools
import math
import subprocess
import sys

import pytest
import torch

import lantern_decode as ld
from lantern_decode.io import fingerprints
from lantern_decode.io.checkpoints import read_weights
from lantern_decode.models import vqgan
from lantern_decode.models.layers import LLAMAGEN_KEYS, split_blocks
from lantern_decode.models.llamagen import LlamaGen
from lantern_decode.models.llamagen_settings import PUBLISHED

SHAPE = PUBLISHED["FoundationVision/LlamaGen/c2i_B_256.pt"].shape
TABLE = "The rest of an image, on a CPU"

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="is for a machine with no GPU")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llamagen")
    torch.manual_seed(0)
    state = split_blocks(LlamaGen(SHAPE, 16384, 16, labels=1000).state_dict(), LLAMAGEN_KEYS, SHAPE)
    torch.save({"model": state}, folder / "c2i_B_256.pt")
    torch.save({"model": vqgan.VQGAN(vqgan.VQConfig()).state_dict()}, folder / "vq.pt")
    yield folder
    for path in folder.iterdir():
        path.unlink()  # 700 MB


@pytest.fixture
def measure(benchmark, record):
    def run(call, row, column, *, ours=False):
        benchmark.group = TABLE
        benchmark.pedantic(call, rounds=3)
        if benchmark.stats:
            stats = benchmark.stats.stats
            error = stats.stddev / stats.rounds**0.5
            record(TABLE, row, column, stats.mean, error, "s", ours=ours)

    return run


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_vqgan(backend, count, folder, measure, threads, monkeypatch):
    """The reference is PyTorch's own convolution, as LlamaGen's decoder calls it."""
    threads(count)
    monkeypatch.setattr(vqgan, "conv3x3", functools.partial(vqgan.conv3x3, backend=backend))
    vq = vqgan.VQGAN.from_state_dict(read_weights(folder / "vq.pt"))
    decode = functools.partial(vq.decode, torch.randint(16384, (1, 16, 16)))
    measure(decode, f"{backend}, VQGAN at 256 pixels", f"threads: {count}", ours=backend == "cpu")


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_load_model(dtype, folder, measure, threads):
    threads(1)
    options = {"vq": folder / "vq.pt", "device": "cpu", "dtype": dtype}
    load = functools.partial(ld.load_model, folder / "c2i_B_256.pt", **options)
    measure(load, f"load_model, {dtype}", "threads: 1")


@pytest.mark.parametrize("cached", [False, True])
def test_fingerprints(cached, folder, measure, monkeypatch, tmp_path):
    def fingerprint():
        return [fingerprints.of_checkpoint(path) for path in folder.iterdir()]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", -1 if cached else math.inf)
    fingerprint()
    measure(fingerprint, f"fingerprints, {'cached' if cached else 'first run'}", "threads: 2")


@pytest.mark.parametrize("module", ["torch", "lantern_decode.cli.main"])
def test_import(module, measure):
    start = functools.partial(
        subprocess.run, [sys.executable, "-c", f"import {module}"], check=True
    )
    measure(start, f"import, {module}", "threads: 1")
