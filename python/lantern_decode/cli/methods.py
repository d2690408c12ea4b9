"""The flags that choose a draft and a rule, and the decoders that they describe."""

import ast
import functools
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

import lantern_kernels as lk

from .. import drafters
from ..decoder import Decoder
from ..engine.drafter import Drafter
from ..io import fingerprints
from ..io.runs import Settings
from ..io.text import read_text
from ..models.base import ImageModel
from ..models.eagle import load_drafter
from . import check, options, plugins

RULES = {"exact": None, "lantern": lk.Lantern, "lantern++": lk.LanternPP, "bounded": lk.BoundedTV}
FLAGS = ("k", "delta", "ratio", "nodes", "window", "depth", "beam")  # those that take a number
_USUAL = {"window": 32, "nodes": 59, "depth": 5, "beam": 10}  # of jacobi and the dynamic tree
_DRAFT_READS = {
    "recall": ("drafter", "nodes"),
    "corrected": ("drafter", "nodes"),
    "dynamic": ("drafter", "nodes", "depth", "beam"),
    "static": ("drafter", "tree"),
    "jacobi": ("window",),
}

Paths = tuple[tuple[int, ...], ...]


class Method(NamedTuple):
    """A draft and a rule. In one from `Methods.choose`, a setting without effect is None."""

    draft: str = "none"  # a built-in name, or the key of a user's own
    rule: str = "exact"  # likewise
    k: int | None = None
    budget: float | None = None  # the rule's delta or ratio
    nodes: int | str | None = None
    window: int | str | None = None  # jacobi's size, which is its nodes less the root
    tree: Paths | None = None  # None is LANTERN++'s
    depth: int | None = None
    beam: int | None = None
    drafter: str | None = None  # its fingerprint

    def effective(self) -> "Method":
        rule = "exact" if self.draft == "none" else self.rule
        read = [*_DRAFT_READS.get(self.draft, ()), *(("k", "budget") if RULES.get(rule) else ())]
        usual = _USUAL if self.draft in ("jacobi", "dynamic") else {}
        given = {name: value for name, value in self._asdict().items() if value is not None}
        values: dict[str, Any] = self._asdict() | usual | given
        return Method(self.draft, rule, **{name: values[name] for name in read})

    @property
    def size(self) -> int | str | None:
        """Its nodes, or "auto"; None if the draft has a shape of its own."""
        return self.window + 1 if isinstance(self.window, int) else self.window or self.nodes

    def sized(self, nodes: int | str | None) -> "Method":
        window = nodes - 1 if isinstance(nodes, int) else nodes
        return self._replace(nodes=nodes, window=window).effective()

    @classmethod
    def from_settings(cls, stored: Settings) -> "Method":
        method = cls(**{name: stored.get(name) for name in cls._fields})  # type: ignore[arg-type]
        return method._replace(tree=method.tree and _sorted(method.tree))


def _sorted(paths: Any) -> Paths:
    return tuple(sorted(map(tuple, paths), key=lambda path: (len(path), path)))


def _one_of(names: Collection[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in names and ":" not in text:
            raise ArgumentTypeError(f"must be {', '.join(names)} or file.py:name, not {text!r}")
        return text

    return check


def _nodes(text: str) -> int | str:
    return text if text == "auto" else options.positive(text)


def add_arguments(parser: ArgumentParser, *, several: bool) -> None:
    """With `several`, each flag takes a list, and a sweep tries their combinations."""
    group = parser.add_argument_group("draft and rule")
    group.add_argument("--drafter", help="an EAGLE drafter, such as train-drafter makes")
    add = functools.partial(group.add_argument, nargs="+" if several else None)
    for flag, names, default in (
        ("--draft", drafters.NAMES, "all that can run" if several else "recall, if exact"),
        ("--rule", RULES, "all" if several else "exact, which is lossless"),
    ):
        about = f"{', '.join(names)}, or your own as file.py:name (default: {default})"
        add(flag, type=_one_of(names), help=about)
    add("--nodes", type=_nodes, help="of a step's tree; 1 is plain decoding (default: auto)")
    add("--delta", type=float, help=f"for lantern and bounded (default: 0.1{' 0.4' * several})")
    add("--ratio", type=float, help="for lantern++ (default: 3)")
    add("--k", type=options.positive, help="neighbors (default: 10 for lantern++, otherwise 1000)")
    add("--window", type=options.positive, help="jacobi's drafts a step (default: 32)")
    add("--tree", help="the static tree: paths like [[0],[1],[0,0]], a file of them, or default")
    add("--depth", type=options.positive, help="the dynamic tree's levels (default: 5)")
    add("--beam", type=options.positive, help="nodes that it expands a level (default: 10)")


def parse_tree(given: str | None) -> Any:
    """JSON, or Python as Medusa and EAGLE write it: `name = [(0,), (0, 0)]`."""
    if given in (None, "default"):
        return None
    text = str(given)
    inline = text.lstrip().startswith(("[", "(")) or "= [" in text or "=[" in text
    try:
        module = ast.parse((text if inline else read_text(Path(text))).strip())
        if len(module.body) != 1 or not isinstance(module.body[0], (ast.Expr, ast.Assign)):
            raise ValueError("it must be one list of paths, such as [[0],[1],[0,0]]")
        paths = ast.literal_eval(module.body[0].value)
        if not lk.Tree.from_choices(paths).max_depth:
            raise ValueError("it must hold at least one draft")
    except (ValueError, TypeError, SyntaxError) as error:
        raise ValueError(f"--tree {given}: {error}") from None
    return paths


class Methods:
    """Makes decoders that share a model, a drafter, sampling settings and a table of neighbors."""

    def __init__(self, args: Namespace, model: ImageModel) -> None:
        self.model, self.sampling = model, options.sampling(args, model)
        rules = args.rule if isinstance(args.rule, list) else [args.rule]
        sweeps_all = args.command == "sweep" and not args.rule
        check.before_generating(model, pools=sweeps_all or any(map(RULES.get, rules)))
        self.drafter = load_drafter(args.drafter, model) if args.drafter else None
        self.fingerprint = fingerprints.of_checkpoint(args.drafter) if args.drafter else None
        self._table: Tensor | None = None
        self._own: dict[str, Any] = {}  # a user's drafters and rules, by their keys

    def _key(self, given: str, flag: str) -> str:
        if ":" not in given:
            return given
        plugin = plugins.load(given, flag)
        self._own[plugin.key] = plugin.value
        return plugin.key

    def choose(self, draft: str | None, rule: str | None, **flags: Any) -> Method:
        """The method that these flags describe: FLAGS and `tree`. None takes a flag's default."""
        rule, ratios = self._key(rule or "exact", "--rule"), rule == "lantern++"
        k = flags["k"] or min(10 if ratios else 1000, self.model.codes - 1)
        budget, usual = (flags["ratio"], 3.0) if ratios else (flags["delta"], 0.1)
        nodes, tree = flags["nodes"] or "auto", flags["tree"] and _sorted(flags["tree"])
        shapes = drafters.Shapes(nodes, tree, flags["window"], flags["depth"], flags["beam"])
        method = Method("", rule, k, usual if budget is None else budget, **shapes._asdict())

        name = draft or drafters.default(self.drafter, self._rule(method), shapes)
        name = "none" if (name, nodes) == ("static", 1) else self._key(name, "--draft")
        method = method._replace(draft=name, drafter=self.fingerprint)
        # As in Decoder, jacobi and the dynamic tree have their usual size once they are asked for.
        if nodes == "auto" and name in ("jacobi", "dynamic") and (draft or any(shapes[1:])):
            nodes = None
        return method.effective() if name == "jacobi" and shapes.window else method.sized(nodes)

    def _rule(self, method: Method) -> Any:
        kind = RULES.get(method.rule)
        if kind is None or method.k is None or method.budget is None:
            return self._own.get(method.rule) or lk.Exact()
        if self._table is None or self._table.shape[1] < method.k:
            self._table = lk.proximity_table(self.model.codebook(), method.k)
        return kind(self._table[:, : method.k], method.budget)

    def _draft(self, method: Method) -> str | Drafter:
        if method.draft not in self._own:
            return method.draft
        own = self._own[method.draft]
        made = own(self.model) if callable(own) and not isinstance(own, Drafter) else own
        if not isinstance(made, Drafter):
            name = method.draft.partition("@")[0]
            raise TypeError(f"--draft: {name} must be a Drafter, or make one from the model")
        return made

    def decoder(self, method: Method) -> Decoder:
        shape = {name: getattr(method, name) for name in ("tree", "depth", "beam")}
        shape |= {"draft": self._draft(method), "nodes": method.size or "auto"}
        if method.size == "auto" and method.draft in ("jacobi", "dynamic"):
            shape = {}  # Decoder sizes these only when they are its own choice
        return Decoder(self.model, self.drafter, rule=self._rule(method), **shape, **self.sampling)


def unused_flags(args: Namespace, chosen: list[Method]) -> list[str]:
    """The flags that were given, and that none of the `chosen` methods reads."""
    read = {name for method in chosen for name in _DRAFT_READS.get(method.draft, ())}
    if args.nodes in ("auto", 1) or ("window" in read and not args.window):
        read.add("nodes")
    for method in (method for method in chosen if RULES.get(method.rule)):
        read |= {"k", "ratio" if method.rule == "lantern++" else "delta"}
    flags = ("drafter", "tree", *FLAGS)
    return [f"--{name}" for name in flags if getattr(args, name) is not None and name not in read]
