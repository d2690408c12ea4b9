"""The built-in ways of drafting. None knows the model's kind."""

import lantern_kernels as lk

from ..engine.drafter import Drafter
from ..engine.request import integer
from ..errors import BadType, BadValue
from ..method import Method, Own
from ..models.base import ImageModel
from ..models.eagle import Eagle, drafter_vocabulary
from .corrected import Corrected
from .dynamic import Dynamic
from .jacobi import Jacobi
from .plain import Plain
from .recall import Recall, ShortRecall, TrainedRecall
from .static import DEFAULT_TREE, Static


def build(model: ImageModel, eagle: Eagle | None, method: Method) -> Drafter:
    """The drafter of a resolved method."""
    if not isinstance(method.draft, str):
        return _own(model, method)
    if method.draft == "none" or method.nodes == 1:
        return Plain(model, shares_noise=method.kind.shares_noise)
    if method.draft == "static":
        assert eagle is not None
        tree = lk.Tree(DEFAULT_TREE) if method.tree is None else lk.Tree.from_choices(method.tree)
        return Static(model, eagle, tree)
    assert method.nodes is not None
    if method.draft == "jacobi":
        return Jacobi(model, method.nodes)
    if method.drafter is None:
        short = method.nodes <= ShortRecall.MOST_NODES
        return (ShortRecall if short else Recall)(model, method.nodes)
    assert eagle is not None
    if method.draft == "dynamic":
        assert method.depth is not None and method.beam is not None
        return Dynamic(model, eagle, method.nodes, method.depth, method.beam)
    kind = Corrected if method.draft == "corrected" else TrainedRecall
    return kind(model, eagle, method.nodes)


def _own(model: ImageModel, method: Method) -> Drafter:
    drafter = method.draft.value if isinstance(method.draft, Own) else method.draft
    if callable(drafter) and not isinstance(drafter, Drafter):
        drafter = drafter(model)
    if not isinstance(drafter, Drafter):
        name = method.draft_name.partition("@")[0]
        raise BadType(f"the draft {name} must be a Drafter, or make one from the model")
    integer("a drafter's nodes", getattr(drafter, "nodes", None), 1, lk.MAX_NODES)
    if drafter.shares_noise and method.rule != "exact":
        raise BadValue("a drafter that shares noise is for the exact rule")
    return drafter


def check_draft_model(eagle: object, model: ImageModel) -> None:
    if not isinstance(eagle, Eagle):
        raise BadType(
            f"drafter must come from load_drafter(name, model), not be a {type(eagle).__name__}; "
            "pass your own Drafter as draft"
        )
    table = eagle.embed_tokens.weight
    found = (*table.shape, table.dtype, table.device)
    needed = (drafter_vocabulary(model), model.shape.width, model.dtype, model.device)
    if found != needed:
        raise BadValue(
            f"the drafter's vocabulary, width, dtype and device are {found}, "
            f"and the model's are {needed}"
        )
