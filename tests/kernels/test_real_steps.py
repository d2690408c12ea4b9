"""Draft trees from a trained model, against an independent float64 implementation's results."""

import functools
import json

import pytest
from safetensors.torch import load_file

import lantern_kernels as lk
from lantern_kernels.core import hardware
from support import upstream
from support.cases import make_rule, results


@functools.cache
def read_steps(source):
    folder = upstream.FULL if source == "full" else upstream.DATA
    return json.loads((folder / "steps.json").read_text()), load_file(folder / "steps.safetensors")


@functools.cache
def neighbor_table(source, k):
    return lk.proximity_table(read_steps(source)[1]["codebook"], k)


@functools.lru_cache(1)
def tree_logits(source, kind):
    """The target's two rows of logits, and for sampled drafts the drafter's probabilities."""
    data = read_steps(source)[1]
    head = data["head"].float()
    logits, uncond = (data[f"{kind}.hidden"].float() @ head.T).unbind(1)
    if kind == "dynamic":
        return logits, uncond, None
    cond, other = (data["static.draft_hidden"].float() @ head.T).unbind(1)
    return logits, uncond, (other + 3 * (cond - other)).softmax(-1)


@pytest.mark.parametrize("index", range(13))
@pytest.mark.parametrize("source", upstream.SOURCES)
def test_real_steps(source, index, backend, device, monkeypatch):
    steps, data = read_steps(source)
    step, kind = steps[index], steps[index]["tree"]
    trees = slice(None)
    if (source, backend, device.type) == ("small", "triton", "cpu"):  # the interpreter is slow
        trees = slice(index % 4, index % 4 + 1)
        monkeypatch.setattr(hardware, "block_per_node", lambda *_: False)  # only the path's nodes
    names = f"{kind}.tokens", f"{kind}.parents", f"uniforms.{index}"
    tensors = *tree_logits(source, kind), *(data[name] for name in names)
    logits, uncond, probs, tokens, parents, uniforms = (
        None if x is None else x[trees].to(device) for x in tensors
    )
    neighbors = neighbor_table(source, step["k"]).to(device) if step["k"] else None
    verdict = lk.verify(
        logits,
        tokens,
        parents,
        rule=make_rule(step["rule"], neighbors, step["value"]),
        draft_probs=probs,
        uncond_logits=uncond,
        uniforms=uniforms,
        backend=backend,
        **{name: step[name] for name in ("cfg_scale", "temperature", "top_k", "top_p")},
    )
    assert results(verdict) == [
        (tree["tokens"], tree["nodes"], tree["relaxed"], lk.Status[tree["status"]])
        for tree in step["expected"][trees]
    ]
