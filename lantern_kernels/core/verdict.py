"""What `verify` returns."""

import enum

import torch
from torch import Tensor

from .versions import register_pytree_node


class Status(enum.IntEnum):
    """A fault that only the device can see. The lowest that applies is reported."""

    OK = 0
    BAD_PARAMETER = 1
    BAD_TREE = 2
    BAD_TOKEN = 3
    BAD_LOGITS = 4


_CAUSES = {
    Status.BAD_PARAMETER: "a per-request setting or a uniform is out of range",
    Status.BAD_TREE: "a parent is not a lower index, or the tree exceeds its bounds",
    Status.BAD_TOKEN: "a draft is outside the vocabulary or token_range",
    Status.BAD_LOGITS: "a row of logits or draft_probs holds NaN, overflows or allows no token",
}


def packed_size(batch: int, nodes: int) -> int:
    """Entries in the one tensor that holds a `Verdict`'s fields."""
    return batch * (2 * nodes + 3)


class Verdict:
    """Tensors on the inputs' device, int64 but for `spent`. Only `verify` makes one."""

    def __init__(self, batch: int, nodes: int, packed: Tensor, spent: Tensor | None = None) -> None:
        # Five allocations would cost more host time than the launch, so the fields share one, in
        # the order below, and a view is made only when it is asked for.
        self._packed = packed
        self._batch = batch
        self._nodes = nodes
        self._spent = spent

    def _matrix(self, index: int) -> Tensor:
        size = self._batch * self._nodes
        return self._packed[index * size : (index + 1) * size].view(self._batch, self._nodes)

    def _vector(self, index: int) -> Tensor:
        start = (2 * self._nodes + index) * self._batch
        return self._packed[start : start + self._batch]

    @property
    def tokens(self) -> Tensor:
        """[B,N]: the accepted drafts, one fresh token, then -1."""
        return self._matrix(0)

    @property
    def nodes(self) -> Tensor:
        """[B,N]: the accepted path from the root, then -1. `tokens[i]` follows `nodes[i]`."""
        return self._matrix(1)

    @property
    def length(self) -> Tensor:
        """[B]: entries in `tokens` and `nodes`. At least 1, or 0 with a bad status."""
        return self._vector(0)

    @property
    def relaxed(self) -> Tensor:
        """[B]: accepted drafts that needed pooled mass."""
        return self._vector(1)

    @property
    def status(self) -> Tensor:
        """[B]: a `Status` for each request."""
        return self._vector(2)

    @property
    def spent(self) -> Tensor | None:
        """fp32 [B,N] under `BoundedTV`, and otherwise None: the budget used for each token.

        Entry i bounds the total variation between p and the law of `tokens[i]`, given chosen
        drafts; for sampled ones, its mean does. It is 0 past `length` and at temperature 0.
        """
        return self._spent

    def tolist(self) -> list[list[int]]:
        """Each request's tokens. Waits for the device, and raises ValueError on a bad status."""
        host = Verdict(self._batch, self._nodes, self._packed.cpu())
        for request, code in enumerate(host.status.tolist()):
            if code:
                status = Status(code)
                raise ValueError(f"request {request} has status {status.name}: {_CAUSES[status]}")
        return [row[:n] for row, n in zip(host.tokens.tolist(), host.length.tolist(), strict=True)]

    def __repr__(self) -> str:
        names = ("tokens", "nodes", "length", "relaxed", "status")
        return f"Verdict({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


def _flatten(verdict: Verdict) -> tuple[list[Tensor], tuple[int, int]]:
    tensors = [x for x in (verdict._packed, verdict._spent) if x is not None]
    return tensors, (verdict._batch, verdict._nodes)


register_pytree_node(Verdict, _flatten, lambda tensors, sizes: Verdict(*sizes, *tensors))


class NoisyVerdict(Verdict):
    """A `Verdict` with every node's best tokens. Only `verify_with_noise` makes one."""

    def __init__(self, batch: int, nodes: int, packed: Tensor, *kept: Tensor) -> None:
        super().__init__(batch, nodes, packed)
        self._kept = kept

    @property
    def top_tokens(self) -> Tensor:
        """int64 [B,N,keep], as from `noisy_top_k`. -1 at padding, and if no row was read."""
        return self._kept[0] if self._kept else self._none(torch.int64)

    @property
    def top_scores(self) -> Tensor:
        """fp32 [B,N,keep]: the scores of `top_tokens`."""
        return self._kept[1] if self._kept else self._none(torch.float32)

    def _none(self, dtype: torch.dtype) -> Tensor:
        return self._packed.new_empty((self._batch, self._nodes, 0), dtype=dtype)


register_pytree_node(
    NoisyVerdict,
    lambda verdict: ([verdict._packed, *verdict._kept], (verdict._batch, verdict._nodes)),
    lambda tensors, sizes: NoisyVerdict(*sizes, *tensors),
)
