"""Every operation as a function of tensors alone, with seeded inputs of fixed shapes."""

import torch

import lantern_kernels as lk
from lantern_kernels.ops import noisy, recall

STATIC = lk.Tree([-1, 0, 0, 1, 1])


def _logits():
    logits, uncond, draft = torch.randn(3, 2, 5, 12)
    return 2 * logits, uncond, draft.softmax(-1)


def _parents():
    return torch.tensor([[-1, 0, 0, 1, 1], [-1, 0, 1, 0, 3]])[torch.randperm(2)]


def _verify_inputs():
    table = (torch.arange(12)[:, None] + torch.randperm(11)[:6] + 1) % 12
    tokens, mixed = torch.randint(1, 12, (2, 5)), torch.randperm(2).float()
    return *_logits(), tokens, _parents(), torch.rand(2, 5), table, mixed


def _fields(out):
    return out.tokens, out.nodes, out.length, out.relaxed, out.status


def verify_static(backend, logits, uncond, q, tokens, parents, uniforms, table, mixed):
    options = {"uncond_logits": uncond, "cfg_scale": 2.0, "top_k": 8, "top_p": 0.9}
    options |= {"draft_probs": q, "uniforms": uniforms, "backend": backend}
    return _fields(lk.verify(logits, tokens, STATIC, rule=lk.BoundedTV(table, 0.4), **options))


def verify_each_its_own(backend, logits, uncond, q, tokens, parents, uniforms, table, mixed):
    tree = lk.Tree(parents, max_depth=2, max_children=2)
    options = {"temperature": mixed, "top_k": 9 - mixed.long(), "top_p": 1 - mixed / 8}
    options |= {"token_range": (1, 12), "uniforms": uniforms, "backend": backend}
    return _fields(lk.verify(logits, tokens, tree, rule=lk.LanternPP(table, mixed + 9), **options))


def verify_greedy_chain(backend, logits, uncond, q, tokens, parents, uniforms, table, mixed):
    return _fields(lk.verify(logits, tokens, temperature=0, backend=backend))


def verify_with_noise(backend, logits, uncond, q, tokens, parents, uniforms, table, mixed):
    options = {"seeds": table[0, :2], "position": table[1, :2], "keep": 2, "temperature": mixed}
    out = noisy.verify_with_noise(logits, tokens, parents, top_k=3, backend=backend, **options)
    return *_fields(out), out.top_tokens, out.top_scores


def noisy_top_k(backend, logits, uncond, q, tokens, parents, uniforms, table, mixed):
    options = {"uncond_logits": uncond, "cfg_scale": 2.0, "token_range": (1, 12)}
    return noisy.noisy_top_k(logits, table[0, :2], parents, 3, backend=backend, **options)


def _recall_inputs():
    memory = [torch.randint(4, size).int() for size in ((2, 8, 32), (2, 32, 8))]
    scores = torch.randn(2, 32, 8).sort(descending=True).values
    return *memory, scores, torch.randint(4, (2, 9)), torch.randint(1, 4, (2,))


def grow_and_remember(backend, keys, choices, scores, image, count):
    memory = recall.Memory(keys.clone(), choices.clone(), scores.clone())
    shape = {"length": 9, "row": 3, "nodes": 5, "spine": 2, "forced": image[0] - 3}
    tree = recall.grow_tree(memory, image, count, **shape, backend=backend)
    top = choices[:, :5].long(), scores[:, :5]
    return *tree, recall.remember(memory, tree, *top, count, backend=backend), *memory


def distribution(backend, logits, uncond, q):
    return lk.distribution(logits, uncond_logits=uncond, cfg_scale=3, top_k=5, backend=backend)


def aggregate(backend, logits, uncond, q, tokens, parents, uniforms, table, mixed):
    return lk.aggregate(q, tokens[..., None], lk.Lantern(table, mixed / 2), backend=backend)


def sample(backend, probs, uniforms):
    return lk.sample(probs, uniforms, backend=backend)


def uniforms(backend, seeds, counter):
    return lk.uniforms(seeds, counter, 5, backend=backend)


def proximity_table(backend, codebook):
    return lk.proximity_table(codebook, 4, metric="cosine", backend=backend)


def tree(backend, parents):
    built = lk.Tree(parents, backend=backend)
    return built.depth, built.ancestors


def tree_attention(backend, q, k, parents, prefix):
    return lk.tree_attention(q, k, -k, lk.Tree(parents), prefix, start=prefix // 2, backend=backend)


def compact_cache(backend, cache, nodes, prefix):
    cache = cache.clone()
    lk.compact_cache(cache, nodes, prefix, backend=backend)
    return cache


def _lengths():
    return torch.randint(290, (2,))


INPUTS = {
    verify_static: _verify_inputs,
    verify_each_its_own: _verify_inputs,
    verify_greedy_chain: _verify_inputs,
    verify_with_noise: _verify_inputs,
    noisy_top_k: _verify_inputs,
    grow_and_remember: _recall_inputs,
    distribution: _logits,
    aggregate: _verify_inputs,
    sample: lambda: (torch.rand(2, 9), torch.rand(2, 3)),
    uniforms: lambda: (_lengths(), _lengths()),
    proximity_table: lambda: (torch.randn(9, 3),),
    tree: lambda: (_parents(),),
    tree_attention: lambda: (
        torch.randn(2, 2, 4, 8),
        torch.randn(2, 1, 300, 8),
        _parents(),
        _lengths(),
    ),
    compact_cache: lambda: (torch.randn(2, 2, 1, 300, 4), torch.randint(-1, 5, (2, 5)), _lengths()),
}
_IN_CUDA = (verify_static, verify_each_its_own, verify_greedy_chain, distribution, aggregate)
_IN_CUDA += (verify_with_noise, noisy_top_k)
PAIRS = [
    (call, name)
    for call in INPUTS
    for name in ("reference", "triton", "cuda")
    if name != "cuda" or call in _IN_CUDA
]


def inputs(call, seed, device="cpu"):
    torch.manual_seed(seed)
    return [x.clone().to(device) for x in INPUTS[call]()]
