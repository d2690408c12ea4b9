"""One step of decoding, and the pass over the prompts that comes before the first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import commit, place_nodes

from ..models.base import ImageModel
from . import cache, own_rule
from .batch import Batch
from .drafter import Draft, Drafter, Scored
from .guidance import Guidance
from .request import SAMPLING, Request, kept_tokens


class Method(NamedTuple):
    """A way of decoding."""

    drafter: Drafter
    rule: lk.Rule | own_rule.OwnRule
    log_probs: bool  # whether to record them


def step(batch: Batch, method: Method) -> None:
    """Draft, run the tree, verify, and keep the accepted path. Nothing is read on the host."""
    model, drafter, nodes = batch.model, method.drafter, method.drafter.nodes
    uniforms = lk.uniforms(batch.seeds, batch.steps, nodes + drafter.draws)
    for_rule, for_drafter = uniforms[:, :nodes], uniforms[:, nodes:]
    draft = drafter.propose(batch, for_drafter)
    draft.check(batch.size, nodes)

    within_image, inputs, positions = place_nodes(
        draft.tokens, draft.tree.to(batch.count.device).depth, batch.progress, model.vocabulary
    )
    states = model(
        model.embed(inputs), batch.context._replace(tree=batch.guidance.tree(draft.tree))
    )
    logits = model.head(states, positions)
    verdict = _verify(batch, method, draft._replace(tokens=within_image), logits, for_rule)

    if not drafter.always_a_chain:
        cache.keep_path(batch.cache, verdict.nodes, batch.root[:, 0])
    drafter.observe(batch, Scored(draft, for_drafter, states, logits, verdict))
    _commit(batch, method, logits, verdict)


def _verify(
    batch: Batch, method: Method, draft: Draft, logits: Tensor, uniforms: Tensor
) -> lk.Verdict:
    target, (tokens, tree, probs) = batch.target(logits), draft
    if method.drafter.shares_noise:
        return lk.verify_with_noise(
            **target, tokens=tokens, parents=tree,
            seeds=batch.seeds, position=batch.count, keep=method.drafter.keeps,
        )  # fmt: skip
    if isinstance(method.rule, lk.Rule):
        return lk.verify(
            **target, tokens=tokens, parents=tree,
            rule=method.rule._shared_by(batch.size), draft_probs=probs, uniforms=uniforms,
        )  # fmt: skip
    return own_rule.verify(method.rule, target, draft, uniforms)


def _commit(batch: Batch, method: Method, logits: Tensor, verdict: lk.Verdict) -> None:
    if method.log_probs:
        longest = min(method.drafter.longest, logits.shape[1])
        nodes, tokens = (x[:, :longest].clamp(min=0) for x in (verdict.nodes, verdict.tokens))
        on_path = batch.guidance.each_row(nodes)[..., None].expand(-1, -1, logits.shape[2])
        p = batch.probabilities(logits.gather(1, on_path)).gather(2, tokens[..., None])[..., 0]
        positions = batch.count[:, None] + torch.arange(longest, device=p.device)
        batch.log_probs.scatter_(1, positions.clamp(max=batch.model.length), p.log())
    commit(batch.progress, verdict)


def prefill(
    model: ImageModel, guidance: Guidance, requests: Sequence[Request], method: Method
) -> tuple[Batch, int]:
    """Reads the prompts of complete requests with equally long prefixes, and draws a token each.

    Returns a batch whose cache is only as long as that needs, and the slots that its prompts take.
    """
    prompts, negatives = zip(*((r.prompt, r.negative_prompt) for r in requests), strict=True)
    prefix = guidance.prefix(model.condition(prompts, negatives))
    kept = torch.tensor([kept_tokens(r) for r in requests], dtype=torch.int64, device=model.device)
    prompt_slots, count = prefix.embeds.shape[1], kept.shape[1]

    batch = Batch.idle(model, guidance, len(requests), prompt_slots + count, 0)
    for name, setting in {"seeds": "seed", **{name: name for name in SAMPLING}}.items():
        values = getattr(batch, name)
        values.copy_(torch.tensor([getattr(r, setting) for r in requests], dtype=values.dtype))
    batch.tokens[:, :count] = kept
    batch.count.fill_(count)
    batch.start.copy_(guidance.by_place(prefix.start))
    batch.shift.copy_(guidance.by_place(prefix.shift))
    batch.root.fill_(batch.slots - 1)

    inputs = torch.cat([prefix.embeds, model.embed(guidance.each_row(kept))], 1)
    states = model(inputs, batch.context._replace(root=None))
    logits, uniforms = batch.logits(states[:, -1:], 0), lk.uniforms(batch.seeds, batch.steps, 1)
    verdict = _verify(batch, method, Draft(batch.last, lk.Tree.chain(1)), logits, uniforms)
    _commit(batch, method, logits, verdict)
    batch.memory.update(method.drafter.allocate(batch))
    method.drafter.begin(batch, prefix, states)
    return batch, prompt_slots
