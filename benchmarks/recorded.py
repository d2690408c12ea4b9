"""Requests from a trained model: four recorded trees of 59 nodes, with their logits.

The model has 4,096 tokens. To reach LlamaGen's 16,384, each is split into four that share its
probability at random, and a draft becomes the likeliest of its four.
tests/data/upstream/README.md describes the recording.
"""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file

import lantern_kernels as lk
from workload import SETTINGS

STEPS = Path(__file__).parents[1] / "tests/data/upstream/steps.safetensors"
SPLIT = 4
UNEVENNESS = 2.0  # the spread of the four's logits


@functools.cache
def _trees(device):
    """bf16 logits [trees,2,N,V], conditional then unconditional; tokens and parents [trees,N]."""
    data = load_file(STEPS)
    logits = data["dynamic.hidden"].float() @ data["head"].float().T
    noise = torch.randn(logits.shape[-1], SPLIT, generator=torch.Generator().manual_seed(0))
    shares = (UNEVENNESS * noise).log_softmax(-1)
    logits = (logits[..., None] + shares).flatten(-2).bfloat16()
    tokens = data["dynamic.tokens"].long()
    tokens = torch.where(tokens >= 0, SPLIT * tokens + shares.argmax(-1)[tokens], -1)
    return logits.to(device), tokens.to(device), data["dynamic.parents"].long().to(device)


@functools.cache
def neighbors(device):
    codebook = load_file(STEPS)["codebook"].repeat_interleave(SPLIT, 0)
    return lk.proximity_table(codebook.to(device), 1000)


def requests(batch, device, seed=0):
    """`verify`'s arguments. Each request has its own uniforms, and its own copy of the logits."""
    torch.manual_seed(seed)
    logits, tokens, parents = _trees(device)
    chosen = (seed * batch + torch.arange(batch, device=device)) % len(logits)
    depth = int(lk.Tree(parents).depth.max())
    children = max(int(row[1:].bincount().max()) for row in parents)
    return SETTINGS | {
        "logits": logits[chosen, 0],
        "uncond_logits": logits[chosen, 1],
        "tokens": tokens[chosen],
        "parents": lk.Tree(parents[chosen], max_depth=depth, max_children=children),
        "uniforms": torch.rand(batch, tokens.shape[1], device=device),
    }
