"""SGLang's tree verification. Nothing here waits for the device, so it can be captured."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks
from ..core.verdict import Verdict
from ..ops.distribution import distribution
from ..ops.tree import Tree
from ..ops.verify import verify
from ..reference.distribution import guide
from ..reference.masks import all_masks
from ._faults import log_faults
from ._filters import unmask_cuts

__all__ = ["settings", "verify_tree"]

_SHAPING = ("uncond_logits", "cfg_scale", "temperature", "top_p", "token_range", "backend")


def settings(sampling_info: Any) -> dict[str, Any]:
    """The options of `verify_tree` for a `SamplingBatchInfo`, less filters that no request uses."""
    facts = sampling_info.facts
    if facts.all_greedy:
        return {"temperature": 0.0}
    options = {"temperature": sampling_info.temperatures.flatten()}
    if facts.need_top_k:
        options["top_k"] = sampling_info.top_ks
    if facts.need_top_p:
        options["top_p"] = sampling_info.top_ps
    if facts.need_min_p:
        options["min_p"] = sampling_info.min_ps
    return options


def _each(name: str, value: float | Tensor, logits: Tensor) -> Tensor:
    """A setting as a [B] tensor."""
    if not isinstance(value, Tensor):
        return logits.new_full(logits.shape[:1], value, dtype=torch.float32)
    checks.tensor(name, value, checks.FLOATS + checks.INDICES, logits.shape[:1], logits.device)
    return value


def _is(value: float | Tensor, *numbers: float) -> bool:
    """Whether a setting is one of `numbers`, as far as the host can tell."""
    return not isinstance(value, Tensor) and value in numbers


def _filter(logits: Tensor, min_p: float | Tensor, options: dict[str, Any]) -> Tensor:
    """Rewrites `logits` [B,N,V] and `options` so that `verify` finds SGLang's distribution."""
    temperature = options.get("temperature", 1.0)
    top_k = options.get("top_k", 0)
    if not isinstance(min_p, Tensor):
        checks.number("min_p", min_p, 0, 1, "between 0 and 1")
    if not isinstance(temperature, Tensor):
        checks.number("temperature", temperature, 0, checks.MAX_FLOAT, "finite and >= 0")
    if _is(temperature, 0):
        return logits

    # SGLang stores greedy as top-k 1, which in `verify` would keep every token of a tie.
    if isinstance(top_k, Tensor):
        greedy = _each("top_k", top_k, logits) == 1
        temperature = torch.where(greedy, 0.0, _each("temperature", temperature, logits))
        options["temperature"] = temperature
    elif top_k == 1:
        options["temperature"] = 0.0
        return logits

    # SGLang measures top-p on the whole row, and `verify` on what top-k leaves. So top-p is applied
    # here, with min-p, which `verify` lacks. Each filter keeps the likeliest tokens, so top-k can
    # still follow in `verify`.
    top_p = options.get("top_p", 1.0)
    if _is(min_p, 0) and (_is(top_k, 0, -1) or _is(top_p, 1)):
        return logits
    return _cut(logits, min_p, options)


def _cut(logits: Tensor, min_p: float | Tensor, options: dict[str, Any]) -> Tensor:
    """Applies guidance, the temperature, top-p and min-p, and takes them out of `options`."""
    probs = distribution(logits, **{name: options[name] for name in _SHAPING if name in options})
    uncond = options.pop("uncond_logits", None)
    cfg_scale = _each("cfg_scale", options.pop("cfg_scale", 1.0), logits)
    temperature = _each("temperature", options.get("temperature", 1.0), logits)
    top_p = _each("top_p", options.get("top_p", 1.0), logits)
    min_p = _each("min_p", min_p, logits)
    valid = (top_p > 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    valid &= (cfg_scale == 1) if uncond is None else cfg_scale.isfinite()
    valid &= temperature.isfinite() & (temperature >= 0)
    options["top_p"] = valid.float()  # 1 is off, and `verify` reports 0 as BAD_PARAMETER
    options["temperature"] = (temperature != 0).float()

    lo, hi = options.get("token_range") or (0, logits.shape[2])
    cond = logits[..., lo:hi]
    uncond = None if uncond is None else uncond[..., lo:hi]
    z, sound = guide(cond, uncond, cfg_scale.float()[:, None, None])
    masked = all_masks(z, cond, uncond)
    probs = probs[..., lo:hi]
    least = torch.where(temperature == 0, 0.0, min_p)[:, None, None] * probs.amax(2, keepdim=True)
    divisor = torch.where(temperature == 0, 1.0, temperature.float())[:, None, None]
    z = (z - z.amax(2, keepdim=True)) / divisor
    z = unmask_cuts(z.masked_fill((probs == 0) | (probs < least), -torch.inf), masked)
    return F.pad(torch.where(sound[..., None], z, torch.nan), (lo, logits.shape[2] - hi))


def _parents(first_child: Tensor, next_sibling: Tensor) -> Tensor:
    """[B,N], with -1 for a node that nothing links to."""
    index = torch.arange(first_child.shape[1], device=first_child.device)

    def pointing_at(links: Tensor) -> Tensor:
        return torch.where(links[:, None] == index[:, None], index, -1).amax(2)

    elder = pointing_at(next_sibling)
    eldest = torch.where(elder >= 0, elder, index)
    reach = 1
    while reach < len(index):
        eldest = eldest.gather(1, eldest)
        reach = 2 * reach
    return pointing_at(first_child).gather(1, eldest)


def verify_tree(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    logits: Tensor,
    *,
    min_p: float | Tensor = 0.0,
    **options: Any,
) -> Verdict:
    """Replaces SGLang's softmax, filters and tree sampler, or its argmax and greedy verifier.

    The first seven arguments are theirs, spelling included, and the first three are written.

    Args:
        predicts: flat. At each accepted node's `retrive_index` it gets the token that follows.
        accept_index: [B,S]: those nodes' `retrive_index`, then -1. Paths have at most S nodes.
        accept_token_num: [B]: accepted drafts, or -1 where the status is bad, which is logged.
        candidates, retrive_index, retrive_next_token, retrive_next_sibling: [B,N].
        logits: [B*N,V] or [B,N,V], before the temperature.
        min_p: a number or [B]. Tokens below this share of the highest probability are cut.
        options: for `verify`, such as `temperature`, `top_k`, `top_p` and `rule`, with SGLang's
            meanings: `top_k` 1 is greedy, `top_p` is measured before `top_k`, and `draft_probs`
            may lack the last node's row.
    """
    checks.tensor("candidates", candidates, checks.INDICES, layout="[B,N]")
    shape = candidates.shape
    device = candidates.device
    checks.tensor("retrive_index", retrive_index, checks.INDICES, shape, device)
    checks.tensor("retrive_next_token", retrive_next_token, checks.INDICES, shape, device)
    checks.tensor("retrive_next_sibling", retrive_next_sibling, checks.INDICES, shape, device)
    checks.tensor("predicts", predicts, checks.INDICES, None, device, layout="[T]")
    checks.tensor("accept_index", accept_index, checks.INDICES, None, device, layout="[B,S]")
    steps = accept_index.shape[1]
    checks.tensor("accept_index", accept_index, checks.INDICES, (shape[0], max(steps, 1)))
    checks.tensor("accept_token_num", accept_token_num, checks.INDICES, shape[:1], device)
    checks.tensor("logits", logits, checks.FLOATS)
    if logits.ndim == 2 and len(logits) == candidates.numel():
        logits = logits.unflatten(0, shape)
    checks.tensor("logits", logits, checks.FLOATS, (*shape, *logits.shape[-1:]), device)

    logits = _filter(logits, min_p, options)
    draft_probs = options.get("draft_probs")
    if isinstance(draft_probs, Tensor) and draft_probs.shape[1:-1] == (shape[1] - 1,):
        options["draft_probs"] = F.pad(draft_probs, (0, 0, 0, 1))
    parents = _parents(retrive_next_token, retrive_next_sibling)
    tokens = torch.where(parents >= 0, candidates, -1)
    verdict = verify(logits, tokens, Tree(parents, max_depth=steps - 1), **options)
    log_faults(verdict.status)

    nodes = verdict.nodes
    size = len(predicts)
    entries = torch.where(nodes >= 0, retrive_index.gather(1, nodes.clamp(min=0)), -1).long()
    accept_index.copy_(F.pad(entries, (0, steps), value=-1)[:, :steps])
    accept_token_num.copy_(verdict.length - 1)
    entries = torch.where((entries >= 0) & (entries < size), entries, size).flatten()
    spare = F.pad(predicts, (0, 1))  # the padding is written to a spare entry
    predicts.copy_(spare.scatter(0, entries, verdict.tokens.flatten().to(predicts.dtype))[:size])
    return verdict
