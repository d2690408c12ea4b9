import functools

import pytest
import torch

import lantern_kernels as lk
import workload
from lantern_kernels.adapters.transformers import speculative_sampling

TABLE = "verify: 59 nodes, 16,384 tokens, CFG, top-k 1000"
BACKENDS = pytest.mark.parametrize("backend", ["cuda", "triton", "reference"])
BATCHES = pytest.mark.parametrize("batch", [1, 8, 64])
MODES = pytest.mark.parametrize("mode", ["graph", "eager"])
rotation = functools.lru_cache(1)(workload.rotation)


def prepare(inputs, **options):
    """The calls, and the tokens a step that they emit."""
    calls = [functools.partial(lk.verify, **arguments, **options) for arguments in inputs]
    return calls, {
        "tokens a step": round(torch.cat([c().length for c in calls]).float().mean().item(), 2)
    }


def lantern(device):
    return lk.Lantern(workload.neighbors(16384, device), 0.4)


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


def test_host_time(timed, usable, device):
    usable("cuda")
    calls, _ = prepare(rotation(1, device), rule=lantern(device), backend="cuda")
    timed(calls, TABLE, "cuda, Lantern", "B = 1", "host")


@MODES
@BATCHES
def test_sglang(batch, mode, timed, device):
    sgl, flashinfer = pytest.importorskip("sgl_kernel"), pytest.importorskip("flashinfer")
    parents, nodes = workload.PARENTS, len(workload.PARENTS)
    first = [parents.index(n) if n in parents else -1 for n in range(nodes)]
    after = [n + 1 if parents[n + 1 : n + 2] == [parents[n]] else -1 for n in range(nodes)]
    links = [torch.tensor([x] * batch, device=device) for x in (first, after)]
    index = torch.arange(batch * nodes, device=device).view(batch, nodes)
    outputs = [
        torch.zeros(s, dtype=torch.int32, device=device) for s in (batch * nodes, (batch, 6), batch)
    ]

    def pipeline(logits, uncond_logits, tokens, uniforms, cfg_scale, top_k, **_):
        guided = torch.lerp(uncond_logits, logits, cfg_scale).flatten(0, 1).float()
        probs = flashinfer.sampling.top_k_renorm_probs(flashinfer.sampling.softmax(guided), top_k)
        probs, final = probs.view(logits.shape), uniforms[:, 0].contiguous()
        sgl.tree_speculative_sampling_target_only(
            *outputs, tokens, index, *links, uniforms, final, probs, torch.zeros_like(probs)
        )

    calls = [functools.partial(pipeline, **arguments) for arguments in rotation(batch, device)]
    timed(calls, TABLE, "SGLang behind FlashInfer, Exact", f"B = {batch}", mode)


@pytest.mark.parametrize("who", ["our adapter", "transformers"])
def test_a_chain_beside_transformers(who, timed, device):
    torch.manual_seed(0)
    logits = 3 * torch.randn(8, 1, 6, 50257, device=device)
    drafts = logits + 0.7 * torch.randn_like(logits)
    ids = drafts.softmax(-1).flatten(0, 2).multinomial(1).view(8, 1, 6)[..., :5]
    step, extra = speculative_sampling, ()
    if who == "transformers":
        step = pytest.importorskip("transformers.generation.utils")._speculative_sampling
        extra = (False,) if "is_done_candidate" in step.__code__.co_varnames else ()
    calls = [
        functools.partial(step, ids[i], drafts[i, :, :5], 5, logits[i], *extra) for i in range(8)
    ]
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


@BACKENDS
@pytest.mark.parametrize("case", GROWTH)
def test_growth(case, backend, timed, usable, device):
    usable(backend)
    if device.type == "cuda" and backend == "reference":
        pytest.skip("the kernels are what could have a cliff")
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
