"""One step of decoding, for every draft and rule."""

import torch
from torch import Tensor

import lantern_kernels as lk
from lantern_kernels.drafting import commit, place_nodes

from . import cache, own_rule
from .batch import Batch
from .drafter import Draft, Drafter, Scored

Rule = lk.Rule | own_rule.OwnRule


def step(batch: Batch, drafter: Drafter, rule: Rule) -> None:
    """Draft, run the tree, verify, and keep the accepted path. Nothing is read on the host."""
    model = batch.model
    uniforms = lk.uniforms(batch.seeds, batch.steps, drafter.nodes + drafter.draws)
    for_rule = uniforms[:, : drafter.nodes]
    for_drafter = uniforms[:, drafter.nodes :]
    draft = drafter.propose(batch, for_drafter)
    draft.check(batch.size, drafter.nodes)

    depth = draft.tree.to(batch.count.device).depth
    inside, inputs, positions = place_nodes(draft.tokens, depth, batch.progress, model.vocabulary)
    context = batch.context._replace(tree=batch.guidance.tree(draft.tree))
    states = model(model.embed(inputs), context)
    logits = model.head(states, positions)
    verdict = _verify(batch, drafter, rule, draft._replace(tokens=inside), logits, for_rule)

    if not drafter.always_a_chain:
        cache.keep_path(batch.cache, verdict.nodes, batch.root[:, 0])
    drafter.observe(batch, Scored(draft, for_drafter, states, logits, verdict))
    _commit(batch, drafter, logits, verdict)


def first_token(batch: Batch, drafter: Drafter, rule: Rule, states: Tensor) -> None:
    """Draws a token from the last of the prefill's hidden `states` [R,P,width]."""
    logits = batch.logits(states[:, -1:], 0)
    uniforms = lk.uniforms(batch.seeds, batch.steps, 1)
    verdict = _verify(batch, drafter, rule, Draft(batch.last, lk.Tree.chain(1)), logits, uniforms)
    _commit(batch, drafter, logits, verdict)


def _verify(
    batch: Batch, drafter: Drafter, rule: Rule, draft: Draft, logits: Tensor, uniforms: Tensor
) -> lk.Verdict:
    target = batch.target(logits)
    if not isinstance(rule, lk.Rule):
        return own_rule.verify(rule, target, draft, uniforms)
    target.update(tokens=draft.tokens, parents=draft.tree)
    if drafter.shares_noise:
        return lk.verify_with_noise(
            **target, seeds=batch.seeds, position=batch.count, keep=drafter.keeps
        )
    return lk.verify(**target, rule=rule, draft_probs=draft.probs, uniforms=uniforms)


def _commit(batch: Batch, drafter: Drafter, logits: Tensor, verdict: lk.Verdict) -> None:
    if batch.log_probs is not None:
        longest = min(drafter.longest, logits.shape[1])
        nodes = verdict.nodes[:, :longest].clamp(min=0)
        tokens = verdict.tokens[:, :longest].clamp(min=0)
        on_path = batch.guidance.each_row(nodes)[..., None].expand(-1, -1, logits.shape[2])
        p = batch.probabilities(logits.gather(1, on_path)).gather(2, tokens[..., None])[..., 0]
        positions = batch.count[:, None] + torch.arange(longest, device=p.device)
        batch.log_probs.scatter_(1, positions.clamp(max=batch.model.length), p.log())
    commit(batch.progress, verdict)
