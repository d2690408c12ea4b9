"""Which draft runs, under which rule and at what size. Nothing else decides that."""

import inspect
import itertools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import lantern_kernels as lk

from .engine.drafter import Drafter
from .engine.memory import batch_shows
from .engine.own_rule import OwnRule
from .engine.request import integer, number
from .errors import BadType, BadValue
from .models.base import ImageModel


class DraftKind(NamedTuple):
    reads: tuple[str, ...]  # of `Method`'s settings
    nodes: int | None = None  # its default size, if that is fixed
    needs_drafter: bool = False
    shares_noise: bool = False  # Gumbel-max sampling: a seed has one image, under the exact rule
    sampled: bool = False  # whether its drafts are sampled, and not chosen


class RuleKind(NamedTuple):
    build: type[lk.Rule]
    reads: tuple[str, ...] = ()  # k, then its budget
    k: int = 0  # its default, for a large codebook


DRAFTS = {
    "none": DraftKind((), shares_noise=True),
    "dynamic": DraftKind(("drafter", "nodes", "depth", "beam"), 59, needs_drafter=True),
    "static": DraftKind(("drafter", "tree"), needs_drafter=True, sampled=True),
    "jacobi": DraftKind(("nodes", "window"), 33, sampled=True),
    "recall": DraftKind(("drafter", "nodes"), shares_noise=True),
    "corrected": DraftKind(("drafter", "nodes"), 16, needs_drafter=True, sampled=True),
}
RULES = {
    "exact": RuleKind(lk.Exact),
    "lantern": RuleKind(lk.Lantern, ("k", "delta"), 1000),
    "lantern++": RuleKind(lk.LanternPP, ("k", "ratio"), 10),
    "bounded": RuleKind(lk.BoundedTV, ("k", "delta"), 1000),
}
_SETTINGS = ("nodes", "window", "tree", "depth", "beam", "k", "delta", "ratio")
_DEFAULTS = {"depth": 5, "beam": 10, "delta": 0.1, "ratio": 3.0}
_MOST_NEIGHBORS = 4096


@dataclass(frozen=True)
class Own:
    """A user's draft or rule, with the key that a run folder knows it by: name@fingerprint."""

    key: str
    value: Any = field(default=None, compare=False)  # a draft's may make a Drafter from the model

    def check_takes(self, what: str, *arguments: str) -> None:
        """Refuses a function that cannot be called with these. A rule may also take `depth`."""
        if not inspect.isfunction(self.value):
            return
        signature = inspect.signature(self.value)
        depth = {"depth": 1} if what == "rule" and "depth" in signature.parameters else {}
        try:
            signature.bind(*arguments, **depth)
        except TypeError:
            name = self.key.partition("@")[0]
            raise BadType(f"the {what} {name} must take ({', '.join(arguments)})") from None


@dataclass(frozen=True)
class Method:
    """A draft, a rule and their settings. A setting of None takes its default.

    Attributes:
        draft: a name from docs/drafts.md, or your own `Drafter`.
        rule: "exact", "lantern", "lantern++", "bounded", a rule from `lantern_kernels`, or your
            own function.
        nodes: the size of a step's tree, the root included. "auto" is the same as None.
        window: jacobi's drafts a step, which is its nodes less the root.
        tree: the static tree, as Medusa's and EAGLE's lists of child ranks.
        depth, beam: the dynamic tree's levels, and the nodes that it expands in each.
        k, delta, ratio: the neighbors and the budget of a rule that is given by name.
        drafter: a name for the trained drafter, such as its fingerprint. None is no drafter.
    """

    draft: str | Drafter | Own | None = field(default=None, hash=False)
    rule: str | lk.Rule | OwnRule | Own = field(default="exact", hash=False)
    _: KW_ONLY
    nodes: int | None = None
    window: int | None = None
    tree: Sequence[Sequence[int]] | None = None
    depth: int | None = None
    beam: int | None = None
    k: int | None = None
    delta: float | None = None
    ratio: float | None = None
    drafter: str | None = None

    def __post_init__(self) -> None:
        if self.rule is None or isinstance(self.rule, lk.Exact):
            object.__setattr__(self, "rule", "exact")
        _check_names(self.draft, self.rule)
        for name in self._given():
            object.__setattr__(self, name, _check_setting(name, getattr(self, name)))

    @property
    def draft_name(self) -> str:
        if isinstance(self.draft, Own):
            return self.draft.key
        return self.draft if isinstance(self.draft, str) else type(self.draft).__name__

    @property
    def rule_name(self) -> str:
        if isinstance(self.rule, Own):
            return self.rule.key
        if isinstance(self.rule, str):
            return self.rule
        names = {kind.build: name for name, kind in RULES.items()}
        return names.get(type(self.rule), "your own")  # type: ignore[arg-type]

    @property
    def kind(self) -> DraftKind:
        """A user's own draft reads no setting."""
        return DRAFTS[self.draft] if isinstance(self.draft, str) else DraftKind(())

    @property
    def pools(self) -> bool:
        """Whether the rule has a table of neighbors."""
        return self.rule_name in RULES and self.rule != "exact"

    @property
    def budget(self) -> float | None:
        return self.ratio if self.delta is None else self.delta

    def _given(self) -> list[str]:
        return [name for name in _SETTINGS if getattr(self, name) is not None]

    def _reads(self) -> tuple[str, ...]:
        return self.kind.reads + (RULES[self.rule].reads if isinstance(self.rule, str) else ())

    def _with(self, **settings: Any) -> "Method":
        """With these settings wherever it has None and reads them."""
        names = [name for name in settings if name in self._reads() and getattr(self, name) is None]
        return replace(self, **{name: settings[name] for name in names})

    def _effective(self) -> "Method":
        """Without the settings that it does not read, and with the defaults that need no model."""
        settings = {name: getattr(self, name) for name in (*_SETTINGS, "drafter")}
        window = settings.pop("window")
        if self.draft == "jacobi" and window is not None:
            settings["nodes"] = window + 1
        return Method(self.draft, self.rule)._with(**settings)._with(**_DEFAULTS)

    def _default_draft(self) -> str:
        """A setting that shapes one draft picks that draft."""
        if self.tree is not None:
            return "static"
        if self.depth is not None or self.beam is not None:
            return "dynamic"
        if self.window is not None and self.drafter is None:
            return "jacobi"
        if self.rule == "exact":
            return "recall"
        if self.rule_name != "lantern":
            return "jacobi" if self.drafter is None else "corrected"
        if self.drafter is None:
            raise BadValue(
                "the lantern rule needs the chosen drafts of a trained drafter, since sampled ones "
                "distort far more than its delta: give --drafter, or use --rule bounded (BoundedTV)"
            )
        return "dynamic"

    def checked(self) -> "Method":
        """Picks the draft, and refuses settings that conflict or have no effect. Needs no model."""
        if self.rule != "exact" and self.nodes == 1 and self.draft in (None, "static"):
            raise BadValue("with nodes=1 there are no drafts, so only the exact rule applies")
        if self.draft is None:
            return replace(self, draft=self._default_draft()).checked()
        if self.nodes == 1 and self.draft in ("none", "static"):
            return replace(self, draft="none", nodes=None, tree=None).checked()
        if self.kind.needs_drafter and self.drafter is None:
            raise BadValue(f"the {self.draft} draft needs a drafter; recall and jacobi need none")
        if self.kind.shares_noise and self.rule != "exact":
            raise BadValue(
                f"the {self.draft} draft is for the exact rule; under another, use corrected, "
                "or jacobi if you have no drafter"
            )
        if unread := [name for name in self._given() if name not in self._reads()]:
            raise BadValue(self._why_unread(unread[0]))
        if self.nodes is not None and self.window is not None:
            raise BadValue("nodes and window both size the jacobi draft; give one of them")
        method = self._effective()
        if method.depth is not None and method.beam is not None:
            drafts = (method.nodes or DRAFTS["dynamic"].nodes or 1) - 1
            if (min(method.depth, drafts) - 1) * min(method.beam, drafts) >= lk.MAX_NODES:
                raise BadValue(f"(depth - 1) times beam must be below {lk.MAX_NODES}")
        return method

    def _why_unread(self, name: str) -> str:
        if drafts := [draft for draft, kind in DRAFTS.items() if name in kind.reads]:
            return f"{name} (--{name}) is for {' or '.join(drafts)}; the draft is {self.draft_name}"
        rules = " or ".join(rule for rule, kind in RULES.items() if name in kind.reads)
        this = self.rule_name if isinstance(self.rule, (str, Own)) else "not given by name"
        return f"{name} (--{name}) is for the rule {rules}; the rule is {this}"

    def resuming(self, stored: "Method") -> "Method":
        """`checked`, for a run that has begun: what this leaves open is as `stored` has it."""
        plain = self.draft == "none" or (self.nodes == 1 and self.draft in (None, "static"))
        if plain and stored.nodes == 1 and not stored.kind.shares_noise:
            return stored
        method = self
        conflicts = stored.kind.shares_noise and self.rule != "exact"
        if self.draft is None and isinstance(stored.draft, str) and not conflicts:
            method = replace(self, draft=stored.draft)
        if method.draft == stored.draft:
            method = method._effective()._with(nodes=stored.nodes, k=stored.k)
        return method.checked()

    def resolved(self, model: ImageModel, batch_size: int) -> "Method":
        """`checked`, with the defaults that follow from the model, its device and the batch.

        Only recall's `nodes` can stay None, where no size shows in the image. Timing then picks it.
        """
        method = self.checked()
        if method.k is not None and method.k >= model.codes:
            raise BadValue(f"k must be below the codebook's {model.codes:,} codes, not {method.k}")
        if method.pools:
            method = method._with(k=max(1, min(RULES[method.rule_name].k, model.codes // 8)))
        if method.draft == "recall" and batch_shows(model):
            return method._with(nodes=_recall_nodes(model, batch_size))
        return method._with(nodes=method.kind.nodes)

    def recorded(self, model: ImageModel) -> "Method":
        """The part of a resolved method that decides `model`'s images."""
        if not self.kind.shares_noise:
            return self
        if not batch_shows(model):
            return Method("recall")
        return Method("recall", nodes=1) if self.draft == "none" or self.nodes == 1 else self

    def build_rule(self, model: ImageModel) -> lk.Rule | OwnRule:
        """A resolved method's rule, with its table."""
        if self.rule == "exact":
            return lk.Exact()
        if isinstance(self.rule, str):
            assert self.k is not None
            table = lk.proximity_table(model.codebook(), self.k)
            return RULES[self.rule].build(table, self.budget)  # type: ignore[call-arg]
        rule = self.rule.value if isinstance(self.rule, Own) else self.rule
        if rule is None:
            raise BadValue(f"the rule {self.rule_name} is a stored name; give its function")
        if isinstance(rule, lk.Rule):
            _check_table(rule, model)
        return rule

    def stored(self) -> dict[str, Any]:
        """The fields of run.json and of a sweep's rows."""
        if not isinstance(self.draft, (str, Own)) or not isinstance(self.rule, (str, Own)):
            raise BadType("a stored method's draft and rule must have names")
        fields: dict[str, Any] = {"rule": self.rule_name, "draft": self.draft_name, "k": self.k}
        fields |= {"budget": self.budget, "nodes": None, "window": None}
        if self.draft == "jacobi":
            fields["window"] = "auto" if self.nodes is None else self.nodes - 1
        elif "nodes" in self.kind.reads:
            fields["nodes"] = self.nodes or "auto"
        return fields | {name: getattr(self, name) for name in ("tree", "depth", "beam", "drafter")}

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> "Method":
        """The inverse of `stored`. Fields that the draft and the rule do not read are ignored."""
        draft = fields["draft"]
        rule = "exact" if draft == "none" else fields["rule"]
        method = cls(draft if draft in DRAFTS else Own(draft), rule if rule in RULES else Own(rule))
        nodes = fields.get("window" if draft == "jacobi" else "nodes")
        if draft == "jacobi" and isinstance(nodes, int):
            nodes += 1
        settings = {name: fields.get(name) for name in ("tree", "depth", "beam", "k", "drafter")}
        settings |= dict.fromkeys(("delta", "ratio"), fields.get("budget"))
        return method._with(nodes=nodes or method.kind.nodes, **settings)._with(**_DEFAULTS)


def _recall_nodes(model: ImageModel, batch_size: int) -> int:
    """A step's nodes over the whole batch stay near where arithmetic starts to limit it."""
    if model.device.type == "cpu":
        total = 4
    else:
        total = 128 if model.shape.width >= 2048 else 256
        if model.dtype.itemsize == 4:
            total //= 4
    nodes = max(1, min(64, model.length, total // batch_size))
    return 1 << (nodes.bit_length() - 1)


def _check_names(draft: object, rule: object) -> None:
    named = isinstance(draft, str) and draft in DRAFTS
    if not (named or draft is None or isinstance(draft, (Drafter, Own))):
        raise BadValue(f"draft must be one of {', '.join(DRAFTS)} or a Drafter, not {draft!r}")
    if isinstance(draft, Own):
        draft.check_takes("draft", "model")
    named = isinstance(rule, str) and rule in RULES
    if isinstance(rule, Own):
        rule.check_takes("rule", "p", "q", "token")
        named = rule.value is None  # as a stored one is
        rule = rule.value
    function = callable(rule) and not isinstance(rule, type)
    if not (named or function or isinstance(rule, lk.Rule)):
        error = BadValue if isinstance(rule, str) else BadType
        raise error(
            f"rule must be one of {', '.join(RULES)}, a rule such as Exact(), or a function, "
            f"not {rule!r}"
        )


def _check_setting(name: str, value: Any) -> Any:
    if name == "tree":
        return _check_tree(value)
    if name == "delta":
        return number(name, value, 0, 1)
    if name == "ratio":
        return number(name, value, 1)
    if name == "nodes" and not isinstance(value, numbers.Number):
        if value != "auto":
            raise BadValue(f"nodes must be 'auto' or an integer, not {value!r}")
        return None
    most = {"k": _MOST_NEIGHBORS, "nodes": lk.MAX_NODES}.get(name, lk.MAX_NODES - 1)
    return integer(name, value, 1, most)


def _check_tree(paths: Any) -> tuple[tuple[int, ...], ...]:
    try:
        if not 0 < len(paths) < lk.MAX_NODES:
            raise ValueError(f"it must hold 1 to {lk.MAX_NODES - 1} drafts, not {len(paths):,}")
        lk.Tree.from_choices(paths)
    except (TypeError, ValueError) as error:
        raise BadValue(f"tree (--tree): {error}") from None
    return tuple(sorted((tuple(map(int, path)) for path in paths), key=lambda p: (len(p), p)))


def _check_table(rule: lk.Rule, model: ImageModel) -> None:
    if not isinstance(rule.budget, (int, float)):
        raise BadType("a decoder's rule must have a number for its delta or ratio, not a tensor")
    if rule.neighbors is None:
        return
    if len(rule.neighbors) not in (model.codes, model.vocabulary) or rule.offset:
        raise BadValue(
            f"the rule's table has {len(rule.neighbors):,} rows at offset {rule.offset}, and this "
            f"model needs {model.codes:,} at offset 0; build it with "
            "proximity_table(model.codebook(), k)"
        )


def grid(
    *, drafter: str | None = None, **lists: Sequence[Any] | None
) -> tuple[list[Method], list[str]]:
    """A sweep's rows: plain decoding, then each distinct combination of `Method`'s arguments.

    Also returns the names of the arguments that no row reads. Needs no model.
    """
    given = {name: values for name, values in lists.items() if values}
    runnable = [name for name, kind in DRAFTS.items() if drafter or not kind.needs_drafter]
    axes: dict[str, Sequence[Any]] = {"draft": runnable, "rule": list(RULES), "delta": [0.1, 0.4]}
    axes |= given
    # If a draft that was asked for could run under none of the rules, its refusal says why.
    skips = "exact" in axes["rule"] or "draft" not in given
    rows = {Method("none"): None}
    read = {"draft", "rule"}
    for values in itertools.product(*axes.values()):
        method = Method(drafter=drafter, **dict(zip(axes, values, strict=True)))
        if method.draft == "none" or (method.nodes == 1 and method.window is None):
            read.add("nodes" if method.nodes == 1 else "draft")
        elif not (skips and method.kind.shares_noise and method.rule != "exact"):
            rows[method._effective().checked()] = None
            sized_by_window = method.draft == "jacobi" and method.window is not None
            read |= set(method._reads()) - ({"nodes"} if sized_by_window else set())
    return list(rows), [name for name in [*given, *["drafter"] * bool(drafter)] if name not in read]
