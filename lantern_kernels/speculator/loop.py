"""The loop: propose a step, take the model's logits, and keep what the rule accepts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import checks, rules
from ..core.verdict import Verdict
from ..ops.recall import MAX_LENGTH
from . import audit
from .methods import Proposal, Relaxed, SharedNoise
from .sampling import Sampling, read_seeds
from .step import Step

_EXACT = rules.Exact()


def _check_rule(rule: rules.Rule, lo: int, hi: int) -> None:
    rules.check(rule)
    if isinstance(rule, rules.Lantern):
        raise ValueError(
            "rule cannot be Lantern, which needs chosen drafts: a Speculator samples its drafts, "
            "and on those Lantern distorts far more than delta. Use BoundedTV or LanternPP"
        )
    if rule.neighbors is not None:
        end = rule.offset + len(rule.neighbors)
        shifted = len(rule.neighbors) == hi - lo and rule.offset != lo
        if shifted or end <= lo or rule.offset >= hi:
            raise ValueError(
                f"rule's table covers tokens {rule.offset} to {end - 1}, and token_range {lo} to "
                f"{hi - 1}; give the rule the first image token's id as offset"
            )


class Speculator:
    """Speculative decoding around any model, with no draft model. Iterate over it, and `accept`.

        for step in spec:
            spec.accept(model(step.tokens, step.start))

    Args:
        logits, uncond_logits: [B,V], the last row of the prompt's pass. It gives the first token.
        length: tokens to generate.
        seeds: B integers. Under `Exact`, a request's tokens depend on its seed and logits alone.
        row: tokens in a row of the image, a row-end token included. None is no rows.
        nodes: the most tokens in a step. 1 is plain sampling.
        tree: drafts a tree in place of a chain. The model then needs `step.depth` and `step.mask`
            or `step.tree`, and its cache needs `compact_cache`.
        rule: `Exact` drafts by recall. `BoundedTV` and `LanternPP` draft by coupled Jacobi.
        forced: [length], the token that the format dictates at each position, or -1.
        cfg_scale, temperature, top_k, top_p, token_range, backend: as for `verify`.

    Attributes:
        steps: the model's passes so far, the prompt's included.
    """

    def __init__(
        self,
        logits: Tensor,
        *,
        length: int,
        seeds: Sequence[int] | Tensor,
        row: int | None = None,
        nodes: int = 16,
        tree: bool = False,
        rule: rules.Rule = _EXACT,
        forced: Sequence[int] | Tensor | None = None,
        uncond_logits: Tensor | None = None,
        cfg_scale: float | Tensor = 1.0,
        temperature: float | Tensor = 1.0,
        top_k: int | Tensor = 0,
        top_p: float | Tensor = 1.0,
        token_range: tuple[int, int] | None = None,
        backend: str = "auto",
    ) -> None:
        self._length = checks.integer("length", length, 1, MAX_LENGTH)
        self._nodes = checks.integer("nodes", nodes, 1, checks.MAX_NODES)
        if row is not None:
            row = checks.integer("row", row, 1, MAX_LENGTH)
        if not isinstance(tree, bool):
            raise TypeError(f"tree must be True or False, not {type(tree).__name__}")
        filters = {
            "cfg_scale": cfg_scale,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
        }
        sampling = Sampling(logits, uncond_logits, filters, token_range, forced, length, backend)
        _check_rule(rule, sampling.lo, sampling.hi)
        seeds = read_seeds(seeds, sampling.batch, sampling.device)

        self._sampling = sampling
        self._method: SharedNoise | Relaxed
        # The state must stay writable if the caller leaves inference mode after the prompt's pass.
        with torch.inference_mode(False):
            if isinstance(rule, rules.Exact) or self._nodes == 1:
                self._method = SharedNoise(sampling, seeds, self._nodes, self._length, row, tree)
            else:
                self._method = Relaxed(sampling, seeds, self._nodes, rule)
            self._tokens = seeds.new_zeros(sampling.batch, self._length)
        if logits.is_cuda and backend == "auto":  # a wrong kernel leaves no other sign
            self._method.check_kernels(logits.dtype)
        self._count = 0
        self._proposal: Proposal | None = None  # of the step that awaits its logits
        self.steps = 0

        uncond = None if uncond_logits is None else uncond_logits[:, None]
        verdict = self._method.begin(sampling.target(logits[:, None], uncond, 0))
        self._commit(verdict, self._agreed(verdict))

    @property
    def tokens(self) -> Tensor:
        """int64 [B,generated so far]."""
        numbers = slice(self._count)
        return self._sampling.reveal(self._tokens[:, numbers], numbers)

    def __iter__(self) -> "Speculator":
        return self

    def __next__(self) -> Step:
        if self._proposal is not None:
            raise RuntimeError("the last step was not answered: pass its logits to accept()")
        if self._count == self._length:
            raise StopIteration
        start = self._count - 1
        nodes = min(self._nodes, self._length - self._count)
        proposal = self._method.propose(self._tokens, self._count, nodes, self.steps)
        self._proposal = proposal
        numbers: Tensor | slice = slice(start, start + nodes)
        if proposal.positions is not None:
            numbers = proposal.positions - 1
        return Step(self._sampling.reveal(proposal.tokens, numbers), start, proposal.parents)

    def accept(self, logits: Tensor, *, uncond_logits: Tensor | None = None) -> Tensor:
        """Takes the step's logits [B,N,V], and adds at least one token to every request.

        Returns int64 [B,M]: the nodes whose cache entries stay, for `compact_cache`. In a chain
        they are the first M. Requests advance together, by the fewest tokens that one accepted.
        Waits for the device, and raises ValueError for logits such as NaN.
        """
        return self._accept(logits, uncond_logits, checks.MAX_NODES)

    def audit(self, logits: Tensor, *, uncond_logits: Tensor | None = None) -> None:
        """Raises ValueError unless uncached logits give the same tokens, rounding aside.

        A wrong mask or cache gives a wrong image and no error, so audit a new loop once. `logits`
        [B,n,V] come from one ordinary pass over the prompt and the first tokens. They start with
        the row that scores token 0, or with the row of token 0, which scores token 1.
        """
        if not isinstance(self._method, SharedNoise):
            raise ValueError("audit needs rule=Exact(); audit the same loop under that rule")
        checks.tensor("logits", logits, checks.FLOATS, layout="[B,n,V]")
        checks.size("logits", "rows, one for each token so far", logits.shape[1], self._count)
        self._sampling.check(logits, uncond_logits, logits.shape[1])
        found = []
        for first in range(min(2, self._count)):
            end = min(first + logits.shape[1], self._count)
            uncond = None if uncond_logits is None else uncond_logits[:, : end - first]
            target = self._sampling.target(logits[:, : end - first], uncond, first)
            wrong = audit.mismatches(target, self._tokens[:, first:end], self._method.seeds, first)
            if not wrong.any():
                return
            position, request = wrong.T.nonzero()[0].tolist()
            found.append((int(wrong.sum()), first + position, request))
        _, position, request = min(found)  # the rows' true alignment explains more of the tokens
        raise ValueError(
            f"the token at position {position} of request {request} is not the one that these "
            f"logits give, so the steps' logits were wrong from there or earlier. {audit.CAUSES}"
        )

    def _pending(self) -> Proposal:
        if self._proposal is None:
            raise RuntimeError(
                "no step awaits logits: call accept() once for each step of the loop"
            )
        return self._proposal

    def _accept(self, logits: Tensor, uncond_logits: Tensor | None, most: int) -> Tensor:
        """`accept`, for at `most` that many tokens."""
        proposal = self._pending()
        self._sampling.check(logits, uncond_logits, proposal.tokens.shape[1])
        target = self._sampling.target(logits, uncond_logits, self._count, proposal.positions)
        verdict = self._method.verify(target, proposal, self._count)
        emitted = min(most, self._agreed(verdict))
        self._method.observe(target, verdict, emitted, self.steps)
        self._commit(verdict, emitted)
        return verdict.nodes[:, :emitted]

    def _preview(self, node: int, logits: Tensor) -> tuple[Tensor, bool]:
        """The tokens [B] that `accept` would emit after a chain's `node`, given its row [B,V].

        Also whether every request accepts the next draft. There is no guidance or forced token.
        """
        tokens = self._pending().tokens[:, node : node + 2]
        rows = logits[:, None].expand(-1, tokens.shape[1], -1)  # the second is not of interest
        target = self._sampling.target(rows, None, self._count + node)
        verdict = self._method.verify_part(target, tokens, self._count, node)
        return verdict.tokens[:, 0], self._agreed(verdict) == 2

    def _agreed(self, verdict: Verdict) -> int:
        """The tokens that every request has. Raises ValueError on a fault."""
        fewest = min(verdict.length.tolist())
        if not fewest:
            verdict.tolist()  # names the request and its fault
        return fewest

    def _commit(self, verdict: Verdict, emitted: int) -> None:
        self._tokens[:, self._count : self._count + emitted] = verdict.tokens[:, :emitted]
        self._count += emitted
        self._proposal = None
        self.steps += 1
