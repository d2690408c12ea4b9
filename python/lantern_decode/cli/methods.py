"""The flags that choose a draft and a rule, and the decoders that they describe."""

import ast
import functools
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

import lantern_kernels as lk

from .. import drafters
from ..decoder import Decoder
from ..io import fingerprints
from ..io.runs import Settings
from ..io.text import read_text
from ..models.base import ImageModel
from ..models.eagle import load_drafter
from . import options

RULES = {"exact": None, "lantern": lk.Lantern, "lantern++": lk.LanternPP, "bounded": lk.BoundedTV}
WINDOW = 32

Paths = tuple[tuple[int, ...], ...]

_DRAFT_READS = {"static": ("drafter", "tree"), "dynamic": ("drafter",), "jacobi": ("window",)}


class Method(NamedTuple):
    """A draft and a rule. In one from `Methods.choose`, a setting without effect is None."""

    draft: str = "none"
    rule: str = "exact"
    k: int | None = None
    budget: float | None = None  # the rule's delta or ratio
    window: int | None = None
    tree: Paths | None = None  # None is LANTERN++'s
    drafter: str | None = None  # its fingerprint

    def effective(self) -> "Method":
        rule = "exact" if self.draft == "none" else self.rule
        read = [*_DRAFT_READS.get(self.draft, ()), *(("k", "budget") if RULES[rule] else ())]
        return Method(self.draft, rule, **{name: getattr(self, name) for name in read})

    @classmethod
    def from_settings(cls, stored: Settings) -> "Method":
        method = cls(**{name: stored.get(name) for name in cls._fields})  # type: ignore[arg-type]
        return method._replace(tree=method.tree and _sorted(method.tree))


def _sorted(paths: Any) -> Paths:
    return tuple(sorted(map(tuple, paths), key=lambda path: (len(path), path)))


def add_arguments(parser: ArgumentParser, *, several: bool) -> None:
    """With `several`, each flag takes a list, and a sweep tries their combinations."""
    group = parser.add_argument_group("draft and rule")
    group.add_argument("--drafter", help="an EAGLE drafter, for the dynamic and static trees")
    add = functools.partial(group.add_argument, nargs="+" if several else None)
    drafts = "all that can run" if several else "a tree with a drafter, else jacobi"
    add("--draft", choices=drafters.NAMES, help=f"default: {drafts}")
    add("--rule", choices=RULES, help=f"default: {'all' if several else 'exact: lossless'}")
    add("--delta", type=float, help=f"for lantern and bounded (default: 0.1{' 0.4' * several})")
    add("--ratio", type=float, help="for lantern++ (default: 3)")
    add("--k", type=options.positive, help="neighbors (default: 10 for lantern++, otherwise 1000)")
    add("--window", type=options.positive, help=f"jacobi's drafts a step (default: {WINDOW})")
    add("--tree", help="the static tree: paths like [[0],[1],[0,0]], a file of them, or default")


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
        self.drafter = load_drafter(args.drafter, model) if args.drafter else None
        self.fingerprint = fingerprints.of_checkpoint(args.drafter) if args.drafter else None
        self._table: Tensor | None = None

    def choose(
        self,
        draft: str | None,
        rule: str | None,
        *,
        k: int | None = None,
        delta: float | None = None,
        ratio: float | None = None,
        window: int | None = None,
        tree: Any = None,
    ) -> Method:
        """The method that these flags describe. None takes a flag's default."""
        rule, ratios = rule or "exact", rule == "lantern++"
        k = k or min(10 if ratios else 1000, self.model.codes - 1)
        given, default = (ratio, 3.0) if ratios else (delta, 0.1)
        method = Method(
            "",
            rule,
            k,
            default if given is None else given,
            window or WINDOW,
            tree and _sorted(tree),
        )
        draft = draft or drafters.default(self.drafter, self._rule(method))
        return method._replace(draft=draft, drafter=self.fingerprint).effective()

    def _rule(self, method: Method) -> lk.Rule:
        kind = RULES[method.rule]
        if kind is None or method.k is None or method.budget is None:
            return lk.Exact()
        if self._table is None or self._table.shape[1] < method.k:
            self._table = lk.proximity_table(self.model.codebook(), method.k)
        return kind(self._table[:, : method.k], method.budget)

    def decoder(self, method: Method) -> Decoder:
        shape = {name: getattr(method, name) for name in ("window", "tree")}
        shape = {name: value for name, value in shape.items() if value is not None}
        rule = self._rule(method)
        return Decoder(
            self.model, self.drafter, draft=method.draft, rule=rule, **shape, **self.sampling
        )


def unused_flags(args: Namespace, chosen: list[Method]) -> list[str]:
    """The flags that were given, and that none of the `chosen` methods reads."""
    read = {name for method in chosen for name in _DRAFT_READS.get(method.draft, ())}
    for method in (method for method in chosen if RULES.get(method.rule)):
        read |= {"k", "ratio" if method.rule == "lantern++" else "delta"}
    flags = ("drafter", "delta", "ratio", "k", "window", "tree")
    return [f"--{name}" for name in flags if getattr(args, name) is not None and name not in read]
