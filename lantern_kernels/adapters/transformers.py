"""For transformers: a whole decoding loop for `generate`, and assisted generation's verifier."""

import contextlib

import torch
from torch import Tensor

from ..core import checks, rules
from ..core.arguments import Drafts
from ..core.mode import may_read
from ..core.rules import Exact, Rule
from ..core.verdict import Verdict
from ..cpu.verify import verify as cpu_verify
from ..dispatch import backends
from ..ops import settings
from ..ops.verify import verify
from ._generate import speculative_generate

__all__ = ["speculative_generate", "speculative_sampling"]

_EXACT = Exact()


def _verify_sampled(logits: Tensor, tokens: Tensor, draft_logits: Tensor, rule: Rule) -> Verdict:
    """`draft_logits` has no row for the last node, which `verify` does not read."""
    nodes = logits.shape[1]
    device = logits.device
    if (
        may_read(logits)
        and may_read(draft_logits)
        and backends.choose("verify", "auto", device) == "cpu"
    ):
        # The drafter's softmaxes would be most of the time, and this takes only the path's.
        checks.size("new_logits", "nodes", nodes, checks.MAX_NODES)
        checks.tensor("the drafts", tokens, checks.INDICES, (1, nodes), device)
        rules.check(rule)
        target = settings.target(logits, None, 1.0, 1.0, 0, 1.0, None)
        uniforms = torch.rand(1, nodes, dtype=torch.float32, device=device)
        drafts = Drafts(tokens, None, draft_logits, uniforms, nodes, nodes)
        pooling = rule._pooling(1, device)
        with contextlib.suppress(NotImplementedError):  # a tensor that only PyTorch can read
            return Verdict(1, nodes, *cpu_verify(target, drafts, pooling, from_logits=True))
    draft_probs = logits.new_empty(logits.shape, dtype=torch.float32)
    torch.softmax(draft_logits, 2, out=draft_probs[:, :-1])
    return verify(logits, tokens, rule=rule, draft_probs=draft_probs)


def speculative_sampling(
    candidate_input_ids: Tensor,
    candidate_logits: Tensor | None,
    candidate_length: int,
    new_logits: Tensor,
    is_done_candidate: bool | Tensor = False,
    *,
    assistant_ensemble_weight: float | None = None,
    rule: Rule = _EXACT,
    do_sample: bool = True,
) -> tuple[Tensor, int]:
    """Stands in for `transformers.generation.utils._speculative_sampling`. Raises on a fault.

    transformers calls that only when it samples and has the drafter's logits: not with
    `do_sample=False`, nor with prompt lookup.

    Args:
        candidate_input_ids: [1,T], ending in the `candidate_length` drafts.
        candidate_logits: [1,candidate_length,V], which they were sampled from; None if chosen.
        new_logits: [1,candidate_length+1,V], after the logits processors.
        is_done_candidate: the drafts end the sequence, so no token may follow the last.

    Returns the new tokens [1,n_matches+1], and n_matches.
    """
    if assistant_ensemble_weight is not None:
        raise ValueError("assistant_ensemble_weight is not supported; relax with a rule instead")
    checks.tensor("new_logits", new_logits, checks.FLOATS, layout="[1,N,V]")
    checks.tensor(
        "new_logits", new_logits, checks.FLOATS, (1, candidate_length + 1, new_logits.shape[2])
    )
    checks.tensor("candidate_input_ids", candidate_input_ids, checks.INDICES, layout="[1,T]")
    drafts = candidate_input_ids[:, candidate_input_ids.shape[1] - candidate_length :]
    tokens = torch.nn.functional.pad(drafts.to(new_logits.device), (1, 0))
    if candidate_logits is not None and do_sample:
        shape = (1, candidate_length, new_logits.shape[2])
        checks.tensor("candidate_logits", candidate_logits, (*checks.FLOATS, torch.float64), shape)
        draft_logits = candidate_logits.detach().to(new_logits.device, torch.float32)
        verdict = _verify_sampled(new_logits, tokens, draft_logits, rule)
    else:
        verdict = verify(new_logits, tokens, rule=rule, temperature=float(do_sample))
    length = len(verdict.tolist()[0])
    if is_done_candidate and length > candidate_length > 0:
        length -= 1
    return verdict.tokens[:, :length], length - 1
