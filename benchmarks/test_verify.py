import functools

import pytest
import torch

import lantern_kernels as lk
import recorded
import workload
from lantern_decode.evaluation import peers

RECORDED_TABLE = "verify on recorded trees: 59 nodes, 16,384 tokens, CFG, top-k 1000"
TABLE = "verify on made-up trees: 59 nodes, 16,384 tokens, CFG, top-k 1000"
BACKENDS = pytest.mark.parametrize("backend", ["cuda", "triton", "cpu", "reference"])
BATCHES = pytest.mark.parametrize("batch", [1, 8, 64])
MODES = pytest.mark.parametrize("mode", ["graph", "eager"])
rotation = functools.lru_cache(1)(workload.rotation)


def prepare(inputs, **options):
    """The calls, and the tokens a step that they emit."""
    calls = [functools.partial(lk.verify, **arguments, **options) for arguments in inputs]
    lengths = torch.cat([call().length for call in calls])
    return calls, {"tokens a step": round(lengths.float().mean().item(), 2)}


def lantern(device):
    return lk.Lantern(workload.neighbors(16384, device), 0.4)


@MODES
@BACKENDS
@pytest.mark.parametrize("rule", ["Exact", "Lantern"])
@BATCHES
def test_recorded_trees(batch, rule, backend, mode, timed, usable, device):
    usable(backend)
    chosen = lk.Lantern(recorded.neighbors(device), 0.4) if rule == "Lantern" else lk.Exact()
    inputs = rotation(batch, device, recorded.requests)
    calls, notes = prepare(inputs, rule=chosen, backend=backend)
    repeat = 2 if backend == "reference" else 48
    row = f"{backend}, {rule}"
    timed(calls, RECORDED_TABLE, row, f"B = {batch}", mode, repeat=repeat, **notes)


@MODES
@BACKENDS
@pytest.mark.parametrize("rule", ["Exact", "Lantern"])
@BATCHES
def test_verify(batch, rule, backend, mode, timed, usable, device):
    usable(backend)
    chosen = lantern(device) if rule == "Lantern" else lk.Exact()
    calls, notes = prepare(rotation(batch, device), rule=chosen, backend=backend)
    repeat = 2 if backend == "reference" else 48
    timed(calls, TABLE, f"{backend}, {rule}", f"B = {batch}", mode, repeat=repeat, **notes)


@MODES
@BACKENDS
@pytest.mark.parametrize("top_k", [1000, 0])
def test_verify_with_noise(top_k, backend, mode, timed, usable, device):
    usable(backend)
    seeds = torch.zeros(1, dtype=torch.int64, device=device)
    calls = []
    for seed in range(4):
        arguments = recorded.requests(1, device, seed)
        del arguments["uniforms"]
        arguments |= {"seeds": seeds, "position": seeds + seed, "keep": 8, "top_k": top_k}
        calls.append(functools.partial(lk.verify_with_noise, **arguments, backend=backend))
    table = "verify_with_noise on recorded trees: 59 nodes, 16,384 tokens, CFG, 8 kept a node"
    timed(calls, table, backend, f"top-k {top_k or 'off'}", mode, repeat=4)


def test_host_time(timed, usable, device):
    usable("cuda")
    calls, _ = prepare(rotation(1, device), rule=lantern(device), backend="cuda")
    timed(calls, TABLE, "cuda, Lantern", "B = 1", "host")


@MODES
@BATCHES
def test_sglang(batch, mode, timed, device):
    if device.type != "cuda" or not peers.has_sglang():
        pytest.skip("needs a CUDA GPU, SGLang and FlashInfer")
    inputs = (arguments | {"parents": workload.PARENTS} for arguments in rotation(batch, device))
    calls = [peers.sglang_verify(**arguments) for arguments in inputs]
    timed(calls, TABLE, "SGLang behind FlashInfer, Exact", f"B = {batch}", mode)


@pytest.mark.parametrize("who", ["our adapter", "transformers"])
def test_a_chain_beside_transformers(who, timed, device):
    if who == "transformers":
        pytest.importorskip("transformers")
    torch.manual_seed(0)
    calls = [peers.assisted_step(who, device, seed) for seed in range(8)]
    timed(calls, "assisted generation's step: 5 sampled drafts, 50,257 tokens", who, "B = 1")


GROWTH = {
    "usual": {},
    "640 requests": {"batch": 640},
    "163,840 tokens": {"vocabulary": 163_840},
    "262,144 tokens": {"vocabulary": 262_144},
    "255 siblings": {"parents": [-1] + [0] * 255},
    "256 in a chain": {"parents": list(range(-1, 255))},
    "tied logits": {},
}


@pytest.mark.parametrize("backend", ["cuda", "triton", "cpu"])
@pytest.mark.parametrize("case", GROWTH)
def test_growth(case, backend, timed, usable, device):
    usable(backend)
    options = {"batch": 1} | GROWTH[case]
    inputs = [
        workload.requests(device=device, seed=seed, **options)
        for seed in range(1 if options["batch"] > 1 else 4)
    ]
    for arguments in inputs if case == "tied logits" else ():
        arguments["uncond_logits"] = arguments["logits"] = (arguments["logits"] / 30).round()
    # A ring of neighbors costs a lookup what real ones do, and no time to build.
    ids = torch.arange(options.get("vocabulary", 16384), dtype=torch.int32, device=device)
    rule = lk.Lantern((ids[:, None] + ids[1:1001]).remainder_(len(ids)), 0.4)
    calls, notes = prepare(inputs, rule=rule, backend=backend)
    mode = "graph" if device.type == "cuda" else "eager"
    timed(calls, "verify with Lantern as sizes grow", f"{backend}, {case}", "time", mode, **notes)
