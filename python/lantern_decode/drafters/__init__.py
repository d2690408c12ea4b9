"""The ways of drafting. Each supplies a tree, and knows nothing of the model's kind."""

from collections.abc import Callable, Sequence

import lantern_kernels as lk

from ..batch import Batch
from ..models.eagle import Eagle
from .base import Drafter, Plain
from .dynamic import Dynamic
from .jacobi import Jacobi
from .static import DEFAULT_TREE, Static

NAMES = ("none", "dynamic", "static", "jacobi")


def default(network: Eagle | None, rule: lk.Rule) -> str:
    if network is None:
        return "jacobi"
    return "dynamic" if isinstance(rule, lk.Lantern) else "static"


def choose(
    name: str, network: Eagle | None, paths: Sequence[Sequence[int]] | None, window: int
) -> Callable[[Batch], Drafter]:
    if name not in NAMES:
        raise ValueError(f"draft must be one of {', '.join(NAMES)}, not {name!r}")
    if paths is not None and name != "static":
        raise ValueError(f"tree shapes the static draft, and the draft is {name}")
    if name == "none":
        return Plain
    if name == "jacobi":
        if not 1 <= window <= 255:
            raise ValueError(f"window must be between 1 and 255, not {window}")
        return lambda batch: Jacobi(batch, window)
    if network is None:
        raise ValueError(f"the {name} draft needs a drafter; jacobi needs none")
    if name == "dynamic":
        return lambda batch: Dynamic(batch, network)
    tree = lk.Tree(DEFAULT_TREE) if paths is None else lk.Tree.from_choices(paths)
    if not tree.max_depth:
        raise ValueError("tree must hold at least one draft")
    return lambda batch: Static(batch, network, tree)
