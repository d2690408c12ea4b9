"""Other libraries' versions of our operations, to time beside them. Each is imported on use."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def has_sglang() -> bool:
    return installed("flashinfer") and (installed("sglang") or installed("sgl_kernel"))


def _tree_sampler() -> Callable[..., None]:
    try:
        home = importlib.import_module("sglang.kernels.ops.speculative.sampling")
    except ModuleNotFoundError:
        home = importlib.import_module("sgl_kernel")  # where older releases have it
    return home.tree_speculative_sampling_target_only


def sglang_verify(
    logits: Tensor,
    uncond_logits: Tensor,
    tokens: Tensor,
    parents: list[int],
    uniforms: Tensor,
    cfg_scale: float,
    top_k: int,
) -> Call:
    """SGLang's tree sampler behind FlashInfer's softmax and top-k. Siblings must be adjacent."""
    sampler = _tree_sampler()
    filters = importlib.import_module("flashinfer").sampling
    batch, nodes = tokens.shape
    device = tokens.device
    first = [parents.index(n) if n in parents else -1 for n in range(nodes)]
    after = [n + 1 if parents[n + 1 : n + 2] == [parents[n]] else -1 for n in range(nodes)]
    links = [torch.tensor([x] * batch, device=device) for x in (first, after)]
    index = torch.arange(batch * nodes, device=device).view(batch, nodes)
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    shapes = (batch * nodes,), (batch, max(depths) + 1), (batch,)
    outputs = [tokens.new_zeros(shape, dtype=torch.int32) for shape in shapes]
    final = uniforms[:, 0].contiguous()

    def call() -> None:
        guided = torch.lerp(uncond_logits, logits, cfg_scale).flatten(0, 1).float()
        probs = filters.top_k_renorm_probs(filters.softmax(guided), top_k).view(logits.shape)
        sampler(*outputs, tokens, index, *links, uniforms, final, probs, torch.zeros_like(probs))

    return call


def assisted_step(who: str, device: torch.device, seed: int = 0) -> Call:
    """Verifies 5 sampled drafts over GPT-2's vocabulary: "transformers", or "our adapter"."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(1, 6, 50257, generator=generator)
    drafts = logits[:, :5] + 0.7 * torch.randn(1, 5, 50257, generator=generator)
    ids = drafts[0].softmax(-1).multinomial(1, generator=generator).T
    arguments = [ids.to(device), drafts.to(device), 5, logits.to(device)]
    step = importlib.import_module("lantern_kernels.adapters.transformers").speculative_sampling
    if who == "transformers":
        step = importlib.import_module("transformers.generation.utils")._speculative_sampling
        arguments += [False] * ("is_done_candidate" in step.__code__.co_varnames)
    return lambda: step(*arguments)
