"""Requests like a LlamaGen step's: 59 nodes, guidance, and drafts that pass as often as real ones.

Each node's logits fall off with distance from a random point in an 8-dimensional codebook, so that
neighbors share probability as they do in a trained model. Drafts are the top of a noisy copy.
"""

import functools

import torch
import torch.nn.functional as F

import lantern_kernels as lk

CHILDREN = [10, 8, 5, 3, 2, 1, 1, 0, 0, 0, 0, 6, 3, 1, 0, 0, 0, 0, 0, 3, 1, 0, 0, 0, 1]
CHILDREN += [0] * 6 + [4, 2, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 3, 1, 0, 0, 1]
PARENTS = [-1] + [node for node, count in enumerate(CHILDREN) for _ in range(count)]
SETTINGS = {"cfg_scale": 3.0, "top_k": 1000}
SHARPNESS = 7.5
ROUGHNESS = 3.5
DRAFT_ERROR = 0.7


@functools.cache
def codebook(vocabulary, device):
    generator = torch.Generator().manual_seed(0)
    return F.normalize(torch.randn(vocabulary, 8, generator=generator)).to(device)


@functools.cache
def neighbors(vocabulary, device):
    return lk.proximity_table(codebook(vocabulary, device), 1000)


def requests(batch, device, seed=0, vocabulary=16384, parents=PARENTS):
    """`verify`'s arguments, in bf16."""
    torch.manual_seed(seed)
    ranks = torch.tensor([parents[:n].count(parent) for n, parent in enumerate(parents)])
    logits = torch.empty(2, batch, len(parents), vocabulary, dtype=torch.bfloat16, device=device)
    tokens = torch.empty(batch, len(parents), dtype=torch.int64, device=device)
    for b in range(batch):
        centres = F.normalize(torch.randn(len(parents), 8, device=device))
        z = SHARPNESS * (centres @ codebook(vocabulary, device).T - 1)
        z += ROUGHNESS * torch.randn_like(z)
        logits[0, b] = z
        logits[1, b] = z + 0.1 * torch.randn_like(z)
        top = (z + DRAFT_ERROR * torch.randn_like(z)).topk(int(ranks.max()) + 1).indices
        tokens[b] = top[parents, ranks]
    return SETTINGS | {
        "logits": logits[0],
        "uncond_logits": logits[1],
        "tokens": tokens,
        "parents": lk.Tree(parents).to(device),
        "uniforms": torch.rand(tokens.shape, device=device),
    }


def rotation(batch, device, make=requests):
    """Enough different inputs to outgrow a GPU's L2, and to average over paths."""
    return [make(batch, device, seed) for seed in range(max(2, 48 // batch))]
