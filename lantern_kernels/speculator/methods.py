"""A `Speculator`'s two ways of drafting and verifying. Both draw their numbers as `Decoder` does.

`count` is the tokens so far, the same in every request, and `steps` the passes so far.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.rules import Rule
from ..core.verdict import NoisyVerdict, Verdict
from ..drafting import Grown, Jacobi, Recall
from ..ops.distribution import distribution
from ..ops.noisy import verify_with_noise
from ..ops.uniforms import uniforms
from ..ops.verify import verify
from .sampling import Arguments, Sampling


class Proposal(NamedTuple):
    tokens: Tensor  # [B,N], with -1 for padding
    parents: Tensor | None = None  # [B,N]; None is a chain
    positions: Tensor | None = None  # [B,N]: of the tokens that a tree's nodes score


class _Method:
    operations: tuple[str, ...]  # that it runs

    def __init__(self, sampling: Sampling, seeds: Tensor) -> None:
        self.sampling = sampling
        self.seeds = seeds
        # CUDA C++ has the verification, and Triton the drafts' own operations.
        self.backend = "auto" if sampling.backend == "cuda" else sampling.backend

    def check_kernels(self, dtype: torch.dtype) -> None:
        """Once in a process, `auto` stops using each of its kernels that fails a small case."""
        from .. import selfcheck  # a CPU is spared this import

        unused = {case.operation for case in selfcheck.CASES} - set(self.operations)
        width = self.sampling.hi - self.sampling.lo
        selfcheck.guard(self.sampling.device, dtype, unused, vocabulary=width)

    def _each(self, number: int) -> Tensor:
        return torch.full_like(self.seeds, number)


class SharedNoise(_Method):
    """The exact rule, by Gumbel-max sampling. Drafts come from `Recall`."""

    operations = ("verify_with_noise", "grow_tree", "remember")
    _grown: Grown  # the tree of the step in progress

    def __init__(
        self,
        sampling: Sampling,
        seeds: Tensor,
        nodes: int,
        length: int,
        row: int | None,
        tree: bool,
    ) -> None:
        super().__init__(sampling, seeds)
        self._recall = Recall(nodes, length, row, sampling.stand_ins, not tree, self.backend)
        self._memory = self._recall.allocate(sampling.batch, sampling.device)

    def begin(self, target: Arguments) -> Verdict:
        return self.verify_part(target, self._each(0)[:, None], 0, 0)

    def propose(self, tokens: Tensor, count: int, nodes: int, steps: int) -> Proposal:
        if nodes == 1:
            return Proposal(tokens[:, count - 1 : count])
        if nodes != self._recall.nodes:
            self._recall = dataclasses.replace(self._recall, nodes=nodes)
        grown = self._grown = self._recall.propose(self._memory, tokens, self._each(count))
        if self._recall.chain:
            return Proposal(grown.tokens)
        return Proposal(grown.tokens, grown.parents, grown.positions)

    def verify(self, target: Arguments, proposal: Proposal, count: int) -> Verdict:
        return verify_with_noise(
            tokens=proposal.tokens,
            parents=proposal.parents,
            seeds=self.seeds,
            position=self._each(count),
            keep=Recall.keep if proposal.tokens.shape[1] > 1 else 0,
            **target,
        )

    def verify_part(self, target: Arguments, tokens: Tensor, count: int, node: int) -> Verdict:
        """Verifies `tokens` [B,M], the chain from `node` on, as `verify` would."""
        position = self._each(count + node)
        return verify_with_noise(tokens=tokens, seeds=self.seeds, position=position, **target)

    def observe(self, target: Arguments, verdict: Verdict, emitted: int, steps: int) -> None:
        assert isinstance(verdict, NoisyVerdict)
        if target["logits"].shape[1] > 1:
            best = (verdict.top_tokens, verdict.top_scores)
            self._recall.observe(self._memory, self._grown, *best, self._each(steps))


class Relaxed(_Method):
    """A relaxed rule. Drafts come from `Jacobi`.

    A request that accepted more than the slowest one gives up the rest, and its guesses there are
    coupled with other uniforms than those that tested them. So they still follow their `probs`.
    """

    operations = ("verify", "distribution", "couple", "uniforms")
    _uniforms: Tensor  # [B,3N] for the step in progress: N for the rule, then the coupling's

    def __init__(self, sampling: Sampling, seeds: Tensor, nodes: int, rule: Rule) -> None:
        super().__init__(sampling, seeds)
        self._rule = rule
        self._jacobi = Jacobi(nodes, self.backend)
        self._memory = self._jacobi.allocate(sampling.batch, sampling.hi, sampling.device)
        self._temperature = torch.empty_like(seeds, dtype=torch.float32)
        self._temperature[:] = sampling.filters["temperature"]

    def _draw(self, steps: int, count: int) -> Tensor:
        return uniforms(self.seeds, self._each(steps), count, backend=self.backend)

    def begin(self, target: Arguments) -> Verdict:
        root = self._each(0)[:, None]
        verdict = verify(tokens=root, rule=self._rule, uniforms=self._draw(0, 1), **target)
        self._jacobi.begin(self._memory, verdict.tokens.clamp(min=0))
        return verdict

    def propose(self, tokens: Tensor, count: int, nodes: int, steps: int) -> Proposal:
        if nodes != self._jacobi.nodes:
            self._jacobi = dataclasses.replace(self._jacobi, nodes=nodes)
        self._uniforms = self._draw(steps, nodes + self._jacobi.draws)
        chain = self._jacobi.propose(self._memory, tokens[:, count - 1 : count])
        # A row of NaN leaves the guess 0. In its place, a token of probability 0 is skipped.
        return Proposal(chain.clamp(min=self.sampling.lo))

    def verify(self, target: Arguments, proposal: Proposal, count: int) -> Verdict:
        return self.verify_part(target, proposal.tokens, count, 0)

    def verify_part(self, target: Arguments, tokens: Tensor, count: int, node: int) -> Verdict:
        """Verifies `tokens` [B,M], the chain from `node` on, as `verify` would."""
        end = node + tokens.shape[1]
        numbers = self._uniforms[:, :end]
        if node:  # entry 0 draws the bonus token wherever the walk stops
            numbers = torch.cat([numbers[:, :1], numbers[:, node + 1 :]], 1)
        probs = self._memory.probs[:, node:end]
        return verify(tokens=tokens, rule=self._rule, draft_probs=probs, uniforms=numbers, **target)

    def observe(self, target: Arguments, verdict: Verdict, emitted: int, steps: int) -> None:
        p = distribution(**target)
        numbers = self._uniforms[:, self._jacobi.nodes :]
        self._jacobi.observe(self._memory, p, self._each(emitted), numbers, self._temperature)
