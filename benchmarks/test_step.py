"""A whole step with random weights, which say nothing of accepted length; then a trained model.

A CPU runs the same code at a smaller shape, which the table's title gives.
"""

import pytest
import torch

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode import demo, drafters
from lantern_decode.models.base import Shape
from lantern_decode.models.eagle import Eagle
from lantern_decode.models.llamagen import LlamaGen


def time_a_step(decoder, prompt, timed, table, device, held):
    """At the middle of an image. `held` are the weights, to be set against the memory in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model = decoder._model
    with torch.no_grad():
        prefix = model.condition([prompt])
        loop = decoder._loop_for(1, prefix)
        loop.prefill(prefix, [0])

    def step():
        loop.batch.count.fill_(model.length // 2)
        loop.step()

    notes = {}
    if device.type == "cuda":
        replay = lk.capture(step, device)
        replay(), replay()
        needed = loop.cache.data.nbytes + sum(
            w.nbytes for m in held for w in m.state_dict().values()
        )
        notes["MB above weights and cache"] = round(
            (torch.cuda.max_memory_allocated() - needed) / 1e6
        )
    mode = "graph" if device.type == "cuda" else "eager"
    timed([step], table, decoder.draft, "a step", mode, repeat=4, **notes)
    assert not loop.batch.status.any()


@pytest.mark.parametrize("draft", drafters.NAMES)
def test_llamagen(draft, timed, device):
    torch.manual_seed(0)
    name, shape, dtype = "XL", Shape(36, 20, 20, 64, 1280, 3584), torch.bfloat16
    if device.type == "cpu":
        name, shape, dtype = "B", Shape(12, 12, 12, 64, 768, 2048), torch.float32
    with device:
        model, network = LlamaGen(shape, 16384, 16).to(dtype), Eagle(shape, 16384).to(dtype)
        rule = lk.Lantern((torch.arange(16384)[:, None] + torch.arange(1, 1001)).int() % 16384, 0.4)
        caption = torch.randn(120, 2048)
    decoder = ld.Decoder(model, network, draft=draft, rule=rule)
    table = f"LlamaGen-{name}'s shape: one captioned image with CFG, Lantern"
    time_a_step(decoder, caption, timed, table, device, [model, network])


@pytest.mark.parametrize("draft", ["transformers' generate", "none", "jacobi"])
def test_janus(draft, timed, device, tmp_path):
    pytest.importorskip("transformers")
    from support import families

    name, sizes, grid, dtype = "Janus-Pro-1B's shape", (24, 16, 2048, 5632), 24, torch.bfloat16
    if device.type == "cpu":
        name, sizes, grid, dtype = "Janus at 4 layers of 512", (4, 4, 512, 1408), 8, torch.float32
    keys = "num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size"
    with device:
        theirs = families.janus(tmp_path, dict(zip(keys, sizes, strict=True)), 16384, grid)
    theirs, table = theirs.to(dtype).eval(), f"{name}: one image with CFG"
    if draft in drafters.NAMES:
        theirs.save_pretrained(tmp_path)
        del theirs
        model = ld.load_model(tmp_path, device=device, dtype=dtype)
        time_a_step(ld.Decoder(model, draft=draft), "a red fox", timed, table, device, [model])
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


@pytest.mark.parametrize("batch", [1, 10])
@pytest.mark.parametrize("draft", drafters.NAMES)
def test_a_trained_model(draft, batch, timed, device):
    model = ld.load_model(demo.MODEL, device=device)
    decoder = ld.Decoder(
        model, ld.load_drafter(demo.DRAFTER, model), draft=draft, cfg_scale=demo.CFG_SCALE
    )

    def generate():
        return decoder.generate(range(10), batch_size=batch)

    notes = {"tokens a step": round(10 * model.length / sum(r.steps for r in generate()), 2)}
    table = "the demo model, end to end: time for an image, exact rule"
    timed([generate], table, draft, f"batch of {batch}", per=10, **notes)
