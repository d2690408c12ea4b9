"""A decoding step's index arithmetic, a launch before the model and one after. Private."""

from typing import Any

from torch import Tensor

from ..core import checks
from ..core.arguments import Progress
from ..core.verdict import Verdict
from ..dispatch import library
from ..reference import bookkeeping as reference


def _fake(
    tokens: Tensor, depth: Tensor, last: Tensor, count: Tensor, rows: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes = tokens.shape
    a, b, c = (count.new_empty((n, nodes)) for n in (batch, batch * rows, batch * rows))
    return a, b, c


_place_nodes = library.define(reference.place_nodes, _fake)
_commit = library.define(
    reference.commit, lambda *_: None, mutates=[f"progress_{name}" for name in Progress._fields]
)


def place_nodes(
    tokens: Tensor, depth: Tensor, progress: Progress, vocabulary: int, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """Puts trees of `tokens` [B,N], at `depth` [N] or [B,N], after the images so far.

    Returns the tokens with -1 past an image's end, [B,N]; and for each of the model's rows,
    [B*rows,N] each, a token to embed, which at the root is `progress.last`, and the position of
    the token that the node predicts.
    """
    (batch, length), device = progress.tokens.shape, progress.tokens.device
    checks.tensor("a draft's tokens", tokens, checks.INDICES, (batch, depth.shape[-1]), device)
    depth, rows = depth.expand_as(tokens), progress.root.shape[1]
    return _place_nodes(
        tokens, depth, progress.last, progress.count, rows, length, vocabulary, backend
    )


def commit(progress: Progress, verdict: Verdict, backend: str = "auto") -> None:
    """Appends each unfinished image's new tokens. A fault finishes its image."""
    if verdict._batch != len(progress.count):
        raise ValueError(f"a verdict for {verdict._batch} cannot advance {len(progress.count)}")
    _commit(progress, verdict._packed, verdict._nodes, backend)
