"""Makes docs/reference.md from the code: `python tests/support/reference_page.py`."""

import argparse
import enum
import functools
import inspect
import re
import types
from pathlib import Path

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode import demo, errors, jobs
from lantern_decode.cli.main import parser
from lantern_decode.demo import gpt
from lantern_kernels import selfcheck

PAGE = Path(__file__).parents[2] / "docs/reference.md"
HEAD = """\
# Reference

Every public name and flag. Releases keep all of them working. `help(name)` gives shapes and
details. `tests/support/reference_page.py` makes this page, and a test keeps it current.
"""
MODULES = [lk, lk.nn, lk.drafting, selfcheck]
MODULES += [getattr(lk.adapters, name) for name in lk.adapters.__all__]
MODULES += [ld, jobs, errors, demo, gpt]
NOT_MADE_BY_USERS = {"Rule", "Verdict", "NoisyVerdict", "Step", "Result", "Drafter", "Grown"}
# A class lists its documented methods and properties, unless only these are public.
MEMBERS = {
    "Drafter": ["propose", "allocate", "observe"],
    "ImageModel": [
        *("condition", "embed", "forward", "head", "codebook", "decode", "encode", "stride"),
        *("check", "truncates", "rotary", "tokenize", "image_size", "grid_size", "weight_dtype"),
    ],
    "Method": [],
    "Grown": [],
    "Context": ["positions", "attend"],
    "Prefix": [],
}
CONSTANTS = {
    "MAX_NODES": "The most nodes that a tree may have.",
    "MODEL": "The path of the built-in model's weights.",
    "VQ": "The path of its VQGAN.",
    "DRAFTER": "The path of its drafter.",
    "CFG_SCALE": "Its guidance scale.",
    "CLASSES": "The names of its classes.",
}
MODEL_ATTRIBUTES = (
    "A model's attributes `grid`, `length`, `vocabulary`, `device`, `dtype`, `cfg_scale`, `top_k` "
    "and `vq` are public too."
)


def row(*cells):
    return "| " + " | ".join(" ".join(str(c).split()).replace("|", "\\|") for c in cells) + " |"


def summary(value):
    return inspect.getdoc(value).split("\n\n")[0]


def entry(name, value):
    if name in CONSTANTS:
        return row(f"`{name}`", CONSTANTS[name])
    special = inspect.isclass(value) and issubclass(value, (enum.Enum, BaseException))
    if special or name in NOT_MADE_BY_USERS or not callable(value):
        return row(f"`{name}`", summary(value))
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    signature = re.sub(r"<function .*?>", "...", str(inspect.Signature(bare)))
    return row(f"`{name}{signature}`", summary(value))


def members(name, value):
    if not inspect.isclass(value) or issubclass(value, enum.Enum):
        return []
    kinds = (types.FunctionType, classmethod, property, functools.cached_property)
    found = [x for x, member in vars(value).items() if isinstance(member, kinds) and member.__doc__]
    return MEMBERS.get(name, [x for x in found if not x.startswith("_")])


def module_table(module):
    lines = [f"\n## {module.__name__}\n", row("Name", "What it is"), "|---|---|"]
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            lines.append(entry(name, value))
            lines += [entry(f"{name}.{x}", getattr(value, x)) for x in members(name, value)]
    return [*lines, "", MODEL_ATTRIBUTES] if module is ld else lines


def flag_rows(command):
    for action in command._actions:
        if not isinstance(action, argparse._HelpAction):
            flag = " ".join(action.option_strings)
            if action.choices:
                flag += " {" + ",".join(map(str, action.choices)) + "}"
            flag += " ..." * (action.nargs == "+")
            yield row(f"`{flag}`", "Required. " * action.required + (action.help or ""))


def command_tables():
    commands = parser()._subparsers._group_actions[0].choices
    flags = {name: list(flag_rows(command)) for name, command in commands.items()}
    loaders = ["generate", "train-drafter", "sweep"]
    common = [line for line in flags[loaders[0]] if all(line in flags[name] for name in loaders)]
    head, lines = [row("Flag", "Meaning"), "|---|---|"], []
    for name, command in commands.items():
        own = [line for line in flags[name] if name not in loaders or line not in common]
        lines += [f"\n## lantern {name}\n", command.description + "\n", *head, *own]
    return [*lines, f"\n## Flags of {', '.join(loaders[:-1])} and {loaders[-1]}\n", *head, *common]


def text():
    lines = [line for module in MODULES for line in module_table(module)]
    return HEAD + "\n".join([*lines, *command_tables()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
