"""The built-in ways of drafting, and the choice among them. None knows the model's kind."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import lantern_kernels as lk
from lantern_kernels.core import checks

from ..engine.drafter import Drafter
from ..engine.runner import Size
from ..engine.tuner import node_counts
from ..models.base import ImageModel
from ..models.eagle import Eagle
from .corrected import Corrected
from .dynamic import Dynamic
from .jacobi import Jacobi
from .plain import Plain
from .recall import make_recall
from .static import DEFAULT_TREE, Static

NAMES = ("none", "dynamic", "static", "jacobi", "recall", "corrected")
NEED_A_NETWORK = ("dynamic", "static", "corrected")
_SAMPLED = ("static", "jacobi", "corrected")


class Shapes(NamedTuple):
    """`Decoder`'s arguments of the same names."""

    nodes: int | str = "auto"
    tree: Sequence[Sequence[int]] | None = None
    window: int | None = None
    depth: int | None = None
    beam: int | None = None


def default(network: Eagle | None, rule: object, shapes: Shapes) -> str:
    """An argument that shapes one draft chooses that draft."""
    if shapes.tree is not None and network is not None:
        return "static"
    if shapes.depth is not None or shapes.beam is not None:
        return "dynamic"
    if network is None:
        return "recall" if isinstance(rule, lk.Exact) and shapes.window is None else "jacobi"
    if isinstance(rule, lk.Exact):
        return "recall"
    return "dynamic" if isinstance(rule, lk.Lantern) else "corrected"


def _check(name: str, network: Eagle | None, rule: object, shapes: Shapes) -> None:
    if name not in NAMES:
        raise ValueError(f"draft must be one of {', '.join(NAMES)} or a Drafter, not {name!r}")
    if network is None and name in NEED_A_NETWORK:
        raise ValueError(f"the {name} draft needs a drafter; recall and jacobi need none")
    if name == "recall" and not isinstance(rule, lk.Exact):
        raise ValueError(
            "the recall draft is for the exact rule; under another, use corrected, "
            "or jacobi if you have no drafter"
        )
    if shapes.tree is not None and name != "static":
        raise ValueError(f"tree shapes the static draft, and the draft is {name}")
    if (shapes.depth, shapes.beam) != (None, None) and name != "dynamic":
        raise ValueError(f"depth and beam shape the dynamic draft, and the draft is {name}")
    if shapes.nodes not in ("auto", 1) and name in ("none", "static"):
        raise ValueError(f"nodes cannot size the {name} draft; tree shapes the static one")
    if shapes.nodes != "auto" and shapes.window is not None and name == "jacobi":
        raise ValueError("nodes and window both size the jacobi draft; give one of them")
    if isinstance(rule, lk.Lantern) and name in _SAMPLED:
        warnings.warn(
            f"the {name} draft samples its drafts, so the lantern rule distorts far more than its "
            "delta suggests; the bounded rule (BoundedTV) keeps within delta",
            stacklevel=4,
        )


def _build(
    name: str, model: ImageModel, network: Eagle | None, shapes: Shapes, nodes: int | None
) -> Drafter:
    """`nodes` is None for a draft's usual size."""
    if name == "none" or nodes == 1:
        return Plain(model, shares_noise=name == "recall")
    if name == "jacobi":
        window = 32 if shapes.window is None else checks.integer("window", shapes.window, 1, 255)
        return Jacobi(model, nodes or window + 1)
    if name == "recall":
        assert nodes is not None
        return make_recall(model, network, nodes)
    assert network is not None
    if name == "corrected":
        assert nodes is not None
        return Corrected(model, network, nodes)
    if name == "dynamic":
        depth = 5 if shapes.depth is None else checks.integer("depth", shapes.depth, 1, 255)
        beam = 10 if shapes.beam is None else checks.integer("beam", shapes.beam, 1, 255)
        return Dynamic(model, network, nodes or 59, depth, beam)
    tree = lk.Tree(DEFAULT_TREE) if shapes.tree is None else lk.Tree.from_choices(shapes.tree)
    if not tree.max_depth:
        raise ValueError("tree must hold at least one draft")
    return Static(model, network, tree)


def _check_network(network: object, model: ImageModel) -> None:
    if not isinstance(network, Eagle):
        raise TypeError(
            f"drafter must come from load_drafter(name, model), not be a {type(network).__name__}; "
            "pass your own Drafter as draft"
        )
    table = network.embed_tokens.weight
    found = (*table.shape, table.dtype, table.device)
    needed = model.drafter_vocabulary, model.shape.width, model.dtype, model.device
    if found != needed:
        raise ValueError(
            f"the drafter's vocabulary, width, dtype and device are {found}, "
            f"and the model's are {needed}"
        )


def choose(
    model: ImageModel,
    network: Eagle | None,
    rule: object,
    draft: str | Drafter | None,
    shapes: Shapes,
) -> tuple[str, dict[Size, Drafter]]:
    """The draft's name, and a drafter of each size that a step may use."""
    if network is not None and not (draft in ("none", "jacobi") and isinstance(network, Eagle)):
        _check_network(network, model)
    if isinstance(draft, Drafter):
        checks.integer("a drafter's nodes", getattr(draft, "nodes", None), 1, checks.MAX_NODES)
        if shapes != Shapes():
            raise ValueError("your own drafter sets its own shape, so give none to the decoder")
        if draft.shares_noise and not isinstance(rule, lk.Exact):
            raise ValueError("a drafter that shares noise is for the exact rule")
        return type(draft).__name__, {Size(draft.nodes, False): draft}
    if isinstance(shapes.nodes, str) and shapes.nodes != "auto":
        raise ValueError(f"nodes must be 'auto' or an integer, not {shapes.nodes!r}")
    name = draft or default(network, rule, shapes)
    _check(name, network, rule, shapes)
    counts: Sequence[int | None] = [None]
    networks = [None if name in ("none", "jacobi") else network]
    if shapes.nodes != "auto":
        counts = [checks.integer("nodes", shapes.nodes, 1, checks.MAX_NODES)]
    elif name in ("recall", "corrected") or (not draft and shapes == Shapes()):
        counts = [nodes for nodes in node_counts(model.device) if nodes <= model.length]
        if name == "recall" and network is not None:
            networks.append(None)  # where arithmetic is the limit, recall is faster without it
    built = [(_build(name, model, one, shapes, n), one) for one in networks for n in counts]
    return name, {Size(x.nodes, one is not None and x.nodes > 1): x for x, one in built}
