"""Launches csrc/cpu/bookkeeping.cpp."""

from torch import Tensor

from ..core.arguments import Progress
from .extension import native


def place_nodes(
    tokens: Tensor,
    depth: Tensor,
    last: Tensor,
    count: Tensor,
    rows: int,
    length: int,
    vocabulary: int,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes = tokens.shape
    live, inputs, positions = (count.new_empty((batch * n, nodes)) for n in (1, rows, rows))
    native.place_nodes(
        tokens=tokens,
        depth=depth,
        last=last,
        count=count,
        rows=rows,
        length=length,
        vocabulary=vocabulary,
        live=live,
        inputs=inputs,
        positions=positions,
    )
    return live, inputs, positions


def commit(progress: Progress, packed: Tensor, nodes: int) -> None:
    native.commit(progress, packed=packed, nodes=nodes)
