"""LlamaGen-B's shape on a CPU, with random weights, beside its peers on one thread and on two.

The rows of a table take turns, since a shared CPU's speed drifts.
"""

import functools
import math
import statistics
import time

import pytest
import torch
import torch.nn.functional as F

import lantern_decode as ld
import lantern_kernels as lk
import stepping
from lantern_decode.demo import gpt, loops
from lantern_decode.models import products
from lantern_decode.models.layers import LLAMAGEN_KEYS, split_blocks
from lantern_decode.models.llamagen import LlamaGen
from lantern_decode.models.stack import fixed_weights

CPU = torch.device("cpu")
SHAPE = stepping.SHAPES["B"]
DTYPES = {"int16": torch.int16, "bf16": torch.bfloat16, "fp32": torch.float32}
NODES = (1, 2, 4, 8, 16)
THREADS = {1: "1 thread", 2: "2 threads"}
CACHED = 247  # slots before `middle_step`'s tree: a caption's 120, and half an image


@pytest.fixture
def in_turns(record, threads, usable):
    """`in_turns(table, calls, turns)` times each of `calls[method, column]`."""
    usable("cpu")

    @torch.no_grad()
    def run(table, calls, turns, per=1):
        for count, settings in THREADS.items():
            threads(count)
            times = {key: [] for key in calls}
            for _ in range(1 + turns):
                for key, call in calls.items():
                    began = time.perf_counter()
                    call()
                    times[key].append(1e3 * (time.perf_counter() - began) / per)
            for (method, column), (_, *warm) in times.items():
                error = statistics.stdev(warm) * math.sqrt(math.pi / 2 / turns)  # of a median
                row = f"{method}, {settings}"
                ours = method == "ours in int16"
                record(table, row, column, statistics.median(warm), error, "ms", ours=ours)

    return run


@pytest.fixture
def llama_cpp_steps(tmp_path):
    """By method and nodes. There are none if llama-cpp-python or gguf is not installed."""
    try:
        from peers import llama
    except ImportError:
        yield {}
        return
    models = {}
    for kind in ("f16", "q4_0"):
        llama.write_model(tmp_path / kind, SHAPE, stepping.CODES, kind)
        models[f"llama.cpp in {kind}"] = llama.Model(tmp_path / kind, CACHED)
    yield {(name, nodes): model.step(nodes) for name, model in models.items() for nodes in NODES}
    for model in models.values():
        model.close()


def test_a_step_by_its_nodes(in_turns, llama_cpp_steps):
    """Ours drafts, verifies and samples too, and llama.cpp's is the model's pass alone."""
    calls = {}
    for name, dtype in DTYPES.items():
        model, _, caption = stepping.llamagen("B", CPU, dtype)
        for nodes in NODES:
            decoder = ld.Decoder(model, draft="recall", nodes=nodes)
            calls[f"ours in {name}", nodes] = stepping.middle_step(decoder, caption)[1]
    table = "LlamaGen-B's shape on a CPU: a step with CFG, by its nodes"
    with fixed_weights():  # as the decoder runs its steps, up to 32 in a row
        in_turns(table, calls | llama_cpp_steps, 7)


def test_a_token_beside_an_ordinary_sampler(in_turns):
    """Plain decoding on both sides: random weights say nothing of what drafts would add."""
    grid = 8
    torch.manual_seed(0)
    model = LlamaGen(SHAPE, stepping.CODES, grid, labels=1000).eval().requires_grad_(False)
    ordinary = gpt.GPT(split_blocks(model.state_dict(), LLAMAGEN_KEYS, SHAPE), grid)
    products.pack(model, torch.int16)
    decoder = ld.Decoder(model, nodes=1, cfg_scale=4.0)
    calls = {
        ("an ordinary PyTorch sampler in fp32", "a token"): lambda: loops.ordinary(
            ordinary, 7, 0, 4.0
        ),
        ("ours in int16", "a token"): lambda: decoder.generate([7]),
    }
    table = f"LlamaGen-B's shape on a CPU: sampling {grid}×{grid} tokens with CFG and no drafts"
    in_turns(table, calls, 2, per=grid**2)


def test_the_products_alone(in_turns):
    width = SHAPE.width
    block = [(3 * width, width), (width, width), (2 * SHAPE.inner, width), (width, SHAPE.inner)]
    weights = [torch.rand(shape) for shape in [*block * SHAPE.layers, (stepping.CODES, width)]]
    ways = {"F.linear in fp32": (F.linear, weights, torch.float32)}
    if torch.backends.mkldnn.is_available():
        ops = torch.ops.mkldnn
        ways["oneDNN's packed fp32"] = (
            lambda x, weight: ops._linear_pointwise(x, weight, None, "none", [], ""),
            [ops._reorder_linear_weight(weight, 2) for weight in weights],
            torch.float32,
        )
    for name, dtype in DTYPES.items():
        packed = [lk.nn.pack(weight, dtype) for weight in weights]
        ways[f"ours in {name}"] = (lk.nn.linear, packed, packed[0].dtype)

    def run(multiply, inputs, matrices):
        for x, matrix in zip(inputs, matrices, strict=True):
            multiply(x, matrix)

    calls = {}
    for name, (multiply, matrices, dtype) in ways.items():
        for rows in (2, 8, 32):
            inputs = [torch.randn(rows, weight.shape[1]).to(dtype) for weight in weights]
            calls[name, rows] = functools.partial(run, multiply, inputs, matrices)
    in_turns("LlamaGen-B's 49 matrix products on a CPU, by their rows", calls, 5)
