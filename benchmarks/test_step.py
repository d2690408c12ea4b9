"""A whole step with random weights, which say nothing of accepted length; then a trained model.

A CPU runs the same code at a smaller shape, which the table's title gives.
"""

import functools
import statistics
import time

import pytest
import torch

import lantern_decode as ld
import lantern_kernels as lk
import stepping
from lantern_decode import demo
from lantern_decode.models import products

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
llamagen = functools.lru_cache(2)(stepping.llamagen)


@pytest.fixture(scope="module", autouse=True)
def free_the_models():
    yield
    llamagen.cache_clear()


def time_a_step(decoder, prompt, timed, table, row, column="a step", held=()):
    """`held` are the networks, whose weights are set against a GPU's memory in use."""
    device = decoder._model.device
    notes = {}
    batch, step = stepping.middle_step(decoder, prompt)
    if device.type == "cuda" and held:
        torch.cuda.reset_peak_memory_stats()
        with torch.no_grad():
            replay = lk.capture(step, device)
            replay()
            replay()
        needed = batch.cache.nbytes + sum(w.nbytes for m in held for w in m.state_dict().values())
        above = torch.cuda.max_memory_allocated() - needed
        notes["MB above weights and cache"] = round(above / 1e6)
    mode = "graph" if device.type == "cuda" else "eager"
    timed([step], table, row, column, mode, repeat=4, **notes)
    assert not batch.status.any()


@pytest.mark.parametrize("name", stepping.DRAFTS)
def test_each_draft(name, timed, device):
    size = "XL" if device.type == "cuda" else "B"
    dtype = products.default_dtype(device)
    model, network, caption = llamagen(size, device, dtype)
    decoder = stepping.decoder_for(name, model, network)
    precision = str(dtype).removeprefix("torch.")
    table = f"LlamaGen-{size}'s shape in {precision}: one captioned image with CFG"
    row = f"{name} (nodes: {stepping.nodes(decoder)})"
    time_a_step(decoder, caption, timed, table, row, held=[model, network])


@torch.no_grad()
def ratios_in_turns(work, baseline, turns):
    """Of their times. Each turn runs both, since a shared CPU's speed drifts."""

    def seconds(call):
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return [seconds(work) / seconds(baseline) for _ in range(turns)]


@pytest.mark.parametrize("nodes", [1, 2, 4, 8, 16, 32])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cost_of_nodes(dtype, nodes, timed, device):
    if device.type == "cpu":
        pytest.skip("test_cpu_step.py times this on a CPU")
    model, _, caption = llamagen("B", device, DTYPES[dtype])
    decoder = ld.Decoder(model, draft="recall", nodes=nodes)
    table = "LlamaGen-B's shape: a step of the recall draft with CFG, by its nodes"
    time_a_step(decoder, caption, timed, table, dtype, str(nodes))


@pytest.mark.parametrize("draft", ["transformers' generate", "none", "jacobi"])
def test_janus(draft, timed, device, tmp_path):
    pytest.importorskip("transformers")
    from support import families

    name = "Janus-Pro-1B's shape"
    sizes = (24, 16, 2048, 5632)
    grid = 24
    dtype = torch.bfloat16
    if device.type == "cpu":
        name = "Janus at 4 layers of 512"
        sizes = (4, 4, 512, 1408)
        grid = 8
        dtype = torch.float32
    keys = "num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size"
    with device:
        theirs = families.janus(tmp_path, dict(zip(keys, sizes, strict=True)), 16384, grid)
    theirs = theirs.to(dtype).eval()
    table = f"{name}: one image with CFG"
    if draft != "transformers' generate":
        theirs.save_pretrained(tmp_path)
        del theirs
        model = ld.load_model(tmp_path, device=device, dtype=dtype)
        time_a_step(ld.Decoder(model, draft=draft), "a red fox", timed, table, draft)
        return
    ids = torch.tensor([[0, 3, 6, 7, 8, 4, 5]], device=device)
    options = {"guidance_scale": 5, "do_sample": True}
    timed(
        [lambda: families.janus_generate(theirs, ids, torch.ones_like(ids), **options)],
        table,
        draft,
        "a step",
        per=grid**2,
    )


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("name", stepping.DRAFTS)
def test_a_trained_model(name, batch, timed, device):
    draft, has_network, nodes = stepping.DRAFTS[name]
    model = ld.load_model(demo.MODEL, device=device)
    network = ld.load_drafter(demo.DRAFTER, model) if has_network else None
    decoder = ld.Decoder(model, network, draft=draft, nodes=nodes, cfg_scale=demo.CFG_SCALE)
    labels = [0, 3, 7, 8]

    def generate():
        return decoder.generate(labels, batch_size=batch)

    notes = {"tokens a step": round(4 * model.length / sum(r.steps for r in generate()), 2)}
    table = "the demo model, end to end: time for an image, exact rule"
    row = f"{name} (nodes: {stepping.nodes(decoder)})"
    timed([generate], table, row, f"batch of {batch}", per=4, **notes)


@pytest.mark.parametrize("batch", [1, 8, 64])
@pytest.mark.parametrize("row", ["no drafter", "with a drafter"])
def test_the_defaults_beside_plain_decoding(row, batch, timed, device):
    """Each turn has new decoders, so it pays for calibration, and on a GPU for its graphs."""
    model = ld.load_model(demo.MODEL, device=device)
    network = ld.load_drafter(demo.DRAFTER, model) if row == "with a drafter" else None
    labels = [number % 10 for number in range(max(batch, 16))]

    def generate(*args, **options):
        decoder = ld.Decoder(model, *args, cfg_scale=demo.CFG_SCALE, **options)
        decoder.generate(labels, batch_size=batch)

    defaults = functools.partial(generate, network)
    gains = ratios_in_turns(functools.partial(generate, draft="none"), defaults, 25)
    gain = statistics.geometric_mean(gains)
    error = statistics.stdev(gains) / len(gains) ** 0.5
    table = "the demo model under the defaults: time for an image, calibration included"
    notes = {"times plain decoding's speed": f"{gain:.2f} ± {error:.2f}"}
    timed([defaults], table, row, f"batch of {batch}", per=len(labels), **notes)
