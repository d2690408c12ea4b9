"""A case for each public operation."""

from typing import Any

import torch
from torch import Tensor

import lantern_kernels as lk

from ..ops import noisy
from .case import Case, Sizes, dynamic_tree, static_tree

_EXACT = lk.Exact()


def _logits(s: Sizes) -> tuple[Tensor, Tensor]:
    logits = 3 * torch.randn(s.batch, s.nodes, s.vocabulary)
    dtype = s.logits_dtype or s.dtype
    return logits.to(dtype), (logits + 0.3 * torch.randn_like(logits)).to(dtype)


def _drafts(logits: Tensor, parents: Tensor) -> Tensor:
    """[B,N]: each node holds one of its parent's three best tokens."""
    batch, nodes = logits.shape[:2]
    best = logits[..., 1:].float().topk(3).indices + 1
    return best[torch.arange(batch)[:, None], parents, (torch.arange(nodes) - 1) % 3]


def _ring(s: Sizes) -> Tensor:
    """A table of neighbors that takes no time to build."""
    steps = torch.randperm(s.vocabulary - 1, dtype=torch.int32)[: s.neighbors] + 1
    return (torch.arange(s.vocabulary, dtype=torch.int32)[:, None] + steps) % s.vocabulary


def _requests(s: Sizes) -> tuple[Tensor, ...]:
    logits, uncond = _logits(s)
    tokens = _drafts(logits, static_tree(s.nodes).parents)
    return logits, uncond, tokens, torch.rand(s.batch, s.nodes)


def _sampled_requests(s: Sizes) -> tuple[Tensor, ...]:
    logits, *rest = _requests(s)
    return logits, *rest, _ring(s), (logits + torch.randn(logits.shape)).softmax(-1)


def _mixed_requests(s: Sizes) -> tuple[Tensor, ...]:
    logits = _logits(s)[0]
    parents = s.parents()
    mixed = (torch.randperm(s.batch) % 2).float()
    return logits, _drafts(logits, parents), parents, torch.rand(parents.shape), _ring(s), mixed


def _noisy_requests(s: Sizes) -> tuple[Tensor, ...]:
    return *_requests(s)[:3], s.lengths(), s.lengths()


def guidance(uncond: Tensor) -> dict[str, Any]:
    top_k = min(1000, uncond.shape[-1] * 2 // 3)
    return {"uncond_logits": uncond, "cfg_scale": 2.0, "top_k": top_k}


def _fields(out: lk.Verdict) -> tuple[Tensor, ...]:
    return out.tokens, out.nodes, out.length, out.relaxed, out.status


def tree(backend: str, parents: Tensor) -> Any:
    built = lk.Tree(parents, max_depth=255, max_children=255, backend=backend)
    return built.depth, built.ancestors


def verify_exact(backend: str, *inputs: Tensor, rule: lk.Rule = _EXACT) -> Any:
    logits, uncond, tokens, uniforms = inputs
    options: Any = {**guidance(uncond), "rule": rule, "uniforms": uniforms, "backend": backend}
    return _fields(lk.verify(logits, tokens, static_tree(tokens.shape[1]), **options))


def verify_long_rows(backend: str, *inputs: Tensor) -> Any:
    return verify_exact(backend, *inputs)


def _long_rows(s: Sizes) -> tuple[Tensor, ...]:
    """At real sizes, too long for a GPU kernel to hold."""
    return _requests(s._replace(nodes=5, vocabulary=4 * s.vocabulary))


def verify_lantern(backend: str, *inputs: Tensor) -> Any:
    return verify_exact(backend, *inputs[:4], rule=lk.Lantern(inputs[4], 0.4))


def verify_static(backend: str, *inputs: Tensor) -> Any:
    logits, uncond, tokens, uniforms, table, q = inputs
    options: Any = {**guidance(uncond), "top_p": 0.9, "draft_probs": q, "uniforms": uniforms}
    rule = lk.BoundedTV(table, 0.4)
    parents = static_tree(tokens.shape[1])
    out = lk.verify(logits, tokens, parents, rule=rule, backend=backend, **options)
    return *_fields(out), out.spent


def verify_each_its_own(backend: str, *inputs: Tensor) -> Any:
    logits, tokens, parents, uniforms, table, mixed = inputs
    out = lk.verify(
        logits,
        tokens,
        dynamic_tree(parents, backend),
        rule=lk.LanternPP(table, mixed + 9),
        temperature=mixed,
        top_k=9 - mixed.long(),
        top_p=1 - mixed / 8,
        token_range=(1, logits.shape[2]),
        uniforms=uniforms,
        backend=backend,
    )
    return _fields(out)


def verify_greedy_chain(backend: str, logits: Tensor, tokens: Tensor) -> Any:
    return _fields(lk.verify(logits, tokens, temperature=0, backend=backend))


def _greedy_chain(s: Sizes) -> tuple[Tensor, Tensor]:
    logits = _logits(s)[0]
    tokens = logits.argmax(-1).roll(1, 1)
    return logits, torch.where(torch.rand(tokens.shape) < 0.7, tokens, 1)


def distribution(backend: str, logits: Tensor, uncond: Tensor) -> Any:
    return lk.distribution(logits, backend=backend, **guidance(uncond))


def aggregate(backend: str, probs: Tensor, tokens: Tensor, table: Tensor, delta: Tensor) -> Any:
    return lk.aggregate(probs, tokens, lk.Lantern(table, delta), backend=backend)


def _candidates(s: Sizes) -> tuple[Tensor, ...]:
    tokens = torch.randint(s.vocabulary, (s.batch, s.rows, 3))
    return s.probabilities(), tokens, _ring(s), torch.rand(s.batch) / 2


def sample(backend: str, probs: Tensor, uniforms: Tensor) -> Any:
    return lk.sample(probs, uniforms, backend=backend)


def _draws(s: Sizes) -> tuple[Tensor, Tensor]:
    return s.probabilities(), torch.randint(1024, (s.batch, s.rows, 3)) / 1024


def uniforms(backend: str, seeds: Tensor, counter: Tensor) -> Any:
    return lk.uniforms(seeds, counter, 59, backend=backend)


def noisy_top_k(backend: str, *inputs: Tensor) -> Any:
    logits, uncond, seeds, positions = inputs
    return noisy.noisy_top_k(logits, seeds, positions, 4, backend=backend, **guidance(uncond))


def _noisy_rows(s: Sizes) -> tuple[Tensor, ...]:
    positions = torch.randint(s.slots, (s.batch, s.rows))
    return *_logits(s._replace(nodes=s.rows)), s.lengths(), positions


def verify_with_noise(backend: str, *inputs: Tensor, keep: int = 8) -> Any:
    logits, uncond, tokens, seeds, position = inputs
    out = noisy.verify_with_noise(
        logits,
        tokens,
        static_tree(tokens.shape[1]),
        seeds=seeds,
        position=position,
        keep=keep,
        backend=backend,
        **guidance(uncond),
    )
    return *_fields(out), *([out.top_tokens, out.top_scores] if keep else [])


def noisy_path(backend: str, *inputs: Tensor) -> Any:
    return verify_with_noise(backend, *inputs, keep=0)


def proximity_table(backend: str, codebook: Tensor) -> Any:
    return lk.proximity_table(codebook, min(1000, len(codebook) // 2), backend=backend)


def _codebook(s: Sizes) -> tuple[Tensor]:
    return (torch.randint(-99, 100, (s.codes, 8)).float(),)


def cosine_table(backend: str, codebook: Tensor) -> Any:
    k = min(1000, len(codebook) // 2)
    return lk.proximity_table(codebook, k, metric="cosine", backend=backend)


def _directions(s: Sizes) -> tuple[Tensor]:
    """Four entries of one size make a length exact, and distances tie often. One code is zero."""
    signs = torch.randint(2, (s.codes, 8)) * 2 - 1
    used = torch.rand(s.codes, 8).argsort(1) < 4
    sizes = 2 ** torch.randint(4, (s.codes, 1))
    sizes[1] = 0
    return ((signs * used * sizes).to(s.dtype),)


def tree_attention(backend: str, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor) -> Any:
    return lk.tree_attention(q, k, v, static_tree(q.shape[2]), prefix, backend=backend)


def _heads(s: Sizes) -> tuple[Tensor, ...]:
    q, k, v = (s.normal(s.batch, s.heads, n, s.head_width) for n in (s.nodes, s.slots, s.slots))
    return q, k, v, s.lengths()


def wide_attention(backend: str, *inputs: Tensor) -> Any:
    return tree_attention(backend, *inputs)


def _wide_heads(s: Sizes) -> tuple[Tensor, ...]:
    """At real sizes, LlamaGen-3B's 100 columns, which some GPUs take in two halves."""
    return _heads(s._replace(head_width=s.head_width * 25 // 16))


def paged_attention(backend: str, *inputs: Tensor) -> Any:
    q, pool, table, parents, prefix = inputs
    return lk.tree_attention(
        q,
        pool[0],
        pool[1],
        dynamic_tree(parents, backend),
        prefix,
        start=prefix // 2,
        page_table=table,
        layout="NHD",
        backend=backend,
    )


def _pages(s: Sizes) -> tuple[Tensor, Tensor]:
    """Keys and values [2,pages,16,Hkv,D], in wide heads that two queries share, and their table."""
    table = torch.randperm(s.batch * s.slots // 16).view(s.batch, -1)
    return s.normal(2, table.numel(), 16, s.heads // 2, 2 * s.head_width), table


def _last_node(s: Sizes) -> tuple[Tensor, ...]:
    return s.normal(s.batch, s.heads, 1, 2 * s.head_width), *_pages(s), s.parents(), s.lengths()


def half_attention(backend: str, *inputs: Tensor) -> Any:
    return paged_attention(backend, *inputs)


def _half_heads(s: Sizes) -> tuple[Tensor, ...]:
    """fp16 at any sizes, for every node of the tree."""
    q = torch.randn(s.batch, s.heads, s.nodes, s.head_width)
    pool, table = _pages(s._replace(head_width=s.head_width // 2))
    return q.half(), pool.half(), table, s.parents(), s.lengths()


def compact_cache(backend: str, cache: Tensor, nodes: Tensor, prefix: Tensor) -> Any:
    lk.compact_cache(cache, nodes, prefix, backend=backend)
    return cache


def compact_pages(backend: str, pool: Tensor, table: Tensor, nodes: Tensor, prefix: Tensor) -> Any:
    lk.compact_cache(pool, nodes, prefix, page_table=table, backend=backend)
    return pool


def _path(s: Sizes) -> tuple[Tensor, Tensor]:
    nodes = torch.randint(-1, s.nodes, (s.batch, s.nodes))
    return torch.where(torch.arange(s.nodes) < 5, nodes, -1), s.lengths()


def _layers(s: Sizes) -> tuple[Tensor, ...]:
    return s.normal(2, 2, s.batch, s.heads, s.slots, s.head_width), *_path(s)


def _paged_layers(s: Sizes) -> tuple[Tensor, ...]:
    pool, table = _pages(s)
    return pool.transpose(2, 3).contiguous(), table, *_path(s)


# Other cases build trees, so that operation comes first.
CASES = [
    Case("build_tree", tree, lambda s: (s.parents(),)),
    Case("verify", verify_exact, _requests, at_start=False),
    Case("verify", verify_lantern, lambda s: (*_requests(s), _ring(s)), more_batches=(8,)),
    Case("verify", verify_long_rows, _long_rows, at_start=False),
    Case("verify", verify_static, _sampled_requests),
    Case("verify", verify_each_its_own, _mixed_requests),
    Case("verify", verify_greedy_chain, _greedy_chain, at_start=False),
    Case("distribution", distribution, lambda s: _logits(s._replace(nodes=s.rows))),
    Case("aggregate", aggregate, _candidates, at_start=False),
    Case("sample", sample, _draws),
    Case("uniforms", uniforms, lambda s: (s.lengths(), s.lengths())),
    Case("noisy_top_k", noisy_top_k, _noisy_rows),
    Case("verify_with_noise", verify_with_noise, _noisy_requests),
    Case("verify_with_noise", noisy_path, _noisy_requests, more_batches=(8,)),
    Case("proximity_table", proximity_table, _codebook),
    Case("proximity_table", cosine_table, _directions, at_start=False),
    Case("tree_attention", tree_attention, _heads),
    Case("tree_attention", wide_attention, _wide_heads, at_start=False),
    Case("tree_attention", paged_attention, _last_node, at_start=False),
    Case("tree_attention", half_attention, _half_heads, at_start=False),
    Case("compact_cache", compact_cache, _layers, in_place=True),
    Case("compact_cache", compact_pages, _paged_layers, in_place=True, at_start=False),
]
