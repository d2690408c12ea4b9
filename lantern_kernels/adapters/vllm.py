"""vLLM's rejection sampler. Nothing here waits for the device, so it can be captured.

vLLM lays the chains of B requests, which differ in length, end to end in T rows. What outlives a
step, such as a temperature, is kept in tables of R entries, and `idx_mapping` finds a request's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks
from ..core.rules import Exact, Rule
from ..ops.distribution import distribution
from ..ops.uniforms import uniforms
from ..ops.verify import verify
from ..reference.masks import MASK_GAP
from ._faults import log_faults

__all__ = ["rejection_sample"]

_EXACT = Exact()


def _best_guess(logits: Tensor) -> Tensor:
    """Each row's argmax, with NaN ranked below ordinary logits and above every kind of mask."""
    return logits.nan_to_num(-MASK_GAP).argmax(-1)


def _draft_probs(
    cache: Any, entries: Tensor, temperature: Tensor, nodes: int, vocabulary: int, backend: str
) -> Tensor:
    """[B,N,V], from the drafter's logits [R,steps,V], which vLLM keeps before the temperature."""
    logits = cache.values
    device = entries.device
    checks.tensor(
        "draft_logits_cache.values", logits, checks.FLOATS, None, device, layout="[R,S,V]"
    )
    checks.integer("draft_logits_cache's steps", logits.shape[1], nodes - 1)
    if cache.row_mapping is not None:  # -1 is no row, and vLLM has then withdrawn the drafts
        entries = cache.row_mapping[entries].clamp(min=0)
    steps = torch.arange(nodes, device=device).clamp(max=logits.shape[1] - 1)  # a leaf's is unread
    logits = logits[..., :vocabulary][entries[:, None], steps]
    probs = distribution(logits, temperature=temperature, backend=backend)
    # A drafter may know fewer tokens than the target, which must still be able to emit the rest.
    missing = vocabulary - probs.shape[2]
    return F.pad(probs, (0, missing)) if missing else probs


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor | None,
    expanded_local_pos: Tensor | None,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    *,
    contexts: Tensor | None = None,
    watermarking: Tensor | None = None,
    watermarking_skip_mask: Tensor | None = None,
    watermark_key: int | None = None,
    fly_window_size: int = 0,
    fly_entropy_threshold: float = 0.3,
    fly_entropy_top_k: int = 3,
    skip_masked_vocab_blocks: bool = False,
    draft_temperature: Tensor | None = None,
    rule: Rule = _EXACT,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    status: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Stands in for vLLM's function of this name. The arguments before `rule` are theirs.

    Args:
        target_logits: [T,V], after vLLM's processors and the temperature.
        draft_logits_cache: their `DraftLogitsCache` if the drafts were sampled, or else None.
        draft_sampled, pos: [T]: each row's token and position. A request's first row is its
            root, and a token of -1 ends its chain.
        cu_num_logits: [B+1]: where each request's rows start, then where the last one's end.
        idx_mapping: [B]: each request's entry in the tables.
        temperature, seed: [R]. Temperature 0 is greedy.
        draft_temperature: [R], at which the drafts were sampled. By default, `temperature`.
        top_k, top_p: [R], for a caller that left these filters out of `target_logits` so that the
            drafts which they cut may pool.
        status: [B], which receives each request's `Status`.

    The other arguments repeat these, tune vLLM's kernels, or select a method that is refused.

    Returns the tokens, int64 [B,num_speculative_steps+1] padded with -1, and their count, int32
    [B]. vLLM's scheduler counts on a token from every request, so one with a bad status gets the
    likeliest token of its first row that is not masked, and the fault is logged.
    """
    for method, selected in (
        ("synthetic acceptance", synthetic_conditional_rates is not None),
        ("block verification", use_block_verification),
        ("FLy", fly_window_size > 0),
        ("watermarking", watermark_key is not None or contexts is not None),
    ):
        if selected:
            raise ValueError(f"vLLM's {method} is not supported; use vLLM's own rejection_sample")
    checks.tensor("target_logits", target_logits, checks.FLOATS, layout="[T,V]")
    total, vocabulary = target_logits.shape
    device = target_logits.device
    checks.tensor("idx_mapping", idx_mapping, checks.INDICES, None, device, layout="[B]")
    batch = len(idx_mapping)
    checks.tensor("cu_num_logits", cu_num_logits, checks.INDICES, (batch + 1,), device)
    checks.tensor("draft_sampled", draft_sampled, checks.INDICES, (total,), device)
    checks.tensor("pos", pos, checks.INDICES, (total,), device)
    checks.tensor("temperature", temperature, checks.FLOATS, None, device, layout="[R]")
    checks.tensor("seed", seed, checks.INDICES, temperature.shape, device)
    if draft_temperature is None:
        draft_temperature = temperature
    checks.tensor("draft_temperature", draft_temperature, checks.FLOATS, temperature.shape, device)
    steps = checks.integer("num_speculative_steps", num_speculative_steps, 1, checks.MAX_NODES - 1)
    nodes = steps + 1
    if not batch <= total <= batch * nodes:
        raise ValueError(
            f"target_logits must have 1 to {nodes} rows a request, not {total} for {batch} requests"
        )
    if status is not None:
        checks.tensor("status", status, checks.INDICES, (batch,), device)
    options: dict[str, Any] = {}
    for name, table, dtypes in (("top_k", top_k, checks.INDICES), ("top_p", top_p, checks.FLOATS)):
        if table is not None:
            checks.tensor(name, table, dtypes, temperature.shape, device)
            options[name] = table[idx_mapping]

    rows = cu_num_logits[:-1, None] + torch.arange(nodes, device=device)  # [B,N]
    padding = rows >= cu_num_logits[1:, None]
    rows = rows.clamp(max=total - 1)
    tokens = draft_sampled[rows].masked_fill(padding, -1)
    temperature = temperature[idx_mapping]
    if draft_logits_cache is not None:
        options["draft_probs"] = _draft_probs(
            draft_logits_cache,
            idx_mapping,
            draft_temperature[idx_mapping],
            nodes,
            vocabulary,
            backend,
        )
    # When every chain has its full length, the rows are in place and need no copy.
    full = total == batch * nodes
    logits = target_logits.unflatten(0, (batch, nodes)) if full else target_logits[rows]
    verdict = verify(
        logits,
        tokens,
        rule=rule,
        temperature=torch.where(temperature > 0, 1.0, temperature),
        # Each step has a new root, so a seeded request never draws the same uniforms twice.
        uniforms=uniforms(seed[idx_mapping], pos[rows[:, 0]], nodes, backend=backend),
        backend=backend,
        **options,
    )
    if status is not None:
        status.copy_(verdict.status)
    log_faults(verdict.status)
    first = verdict.tokens[:, 0]
    first.copy_(torch.where(verdict.length > 0, first, _best_guess(logits[:, 0])))
    return verdict.tokens, verdict.length.clamp(min=1).int()
