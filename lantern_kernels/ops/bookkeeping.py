"""A decoding step's index arithmetic, a launch before the model and one after."""

from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.arguments import Progress
from ..core.verdict import Verdict
from ..dispatch import library
from ..reference import bookkeeping as reference
from .slots import each_request


def _fake(
    tokens: Tensor, depth: Tensor, last: Tensor, count: Tensor, rows: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes = tokens.shape
    inputs = count.new_empty((batch * rows, nodes))
    return count.new_empty((batch, nodes)), inputs, torch.empty_like(inputs)


_place_nodes = library.define(reference.place_nodes, _fake)
_commit = library.define(
    reference.commit, lambda *_: None, mutates=[f"progress_{name}" for name in Progress._fields]
)


def _check(progress: Progress) -> None:
    index = (torch.int64,)
    checks.tensor("progress.tokens", progress.tokens, index, layout="[B,length]")
    checks.tensor("progress.root", progress.root, index, layout="[B,rows]")
    batch, length = progress.tokens.shape
    widths = {"tokens": length, "path": length, "last": 1, "root": progress.root.shape[1]}
    for name, field in zip(Progress._fields, progress, strict=True):
        shape = (batch, widths[name]) if name in widths else (batch,)
        checks.tensor(f"progress.{name}", field, index, shape, progress.tokens.device)


def place_nodes(
    tokens: Tensor, depth: Tensor, progress: Progress, vocabulary: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """Puts trees of `tokens` [B,N], at `depth` [N] or [B,N], after the images so far.

    Returns the tokens with -1 past an image's end, [B,N]; and for each of the model's rows,
    [B*rows,N] each, a token to embed, which at the root is `progress.last`, and the position of
    the token that the node predicts.
    """
    _check(progress)
    batch, length = progress.tokens.shape
    device = progress.tokens.device
    depth = each_request("depth", depth, batch, None, device)
    checks.size("depth", "nodes", depth.shape[1], checks.MAX_NODES)
    checks.tensor("a draft's tokens", tokens, checks.INDICES, depth.shape, device)
    vocabulary = checks.integer("vocabulary", vocabulary, 1, checks.MAX_VOCABULARY)
    rows = progress.root.shape[1]
    return _place_nodes(
        tokens, depth, progress.last, progress.count, rows, length, vocabulary, backend
    )


def commit(progress: Progress, verdict: Verdict, *, backend: str = "auto") -> None:
    """Appends each unfinished image's new tokens. A fault finishes its image."""
    _check(progress)
    if not isinstance(verdict, Verdict):
        raise TypeError(f"verdict must be a Verdict, not {type(verdict).__name__}")
    checks.tensor("verdict", verdict._packed, (torch.int64,), device=progress.count.device)
    if verdict._batch != len(progress.count):
        raise ValueError(f"a verdict for {verdict._batch} cannot advance {len(progress.count)}")
    _commit(progress, verdict._packed, verdict._nodes, backend)
