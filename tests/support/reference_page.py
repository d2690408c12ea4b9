"""Makes docs/reference.md from the code: `python tests/support/reference_page.py`."""

import argparse
import enum
import inspect
from pathlib import Path

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.cli.main import parser

PAGE = Path(__file__).parents[2] / "docs/reference.md"
HEAD = """\
# Reference

Every public name and flag. Releases keep all of them working. `help(name)` gives shapes and
details. `tests/support/reference_page.py` makes this page, and a test keeps it current.
"""
NOT_MADE_BY_USERS = {"Rule", "Verdict", "NoisyVerdict", "Result", "Drafter", "AssumedSetting"}


def row(*cells):
    return "| " + " | ".join(" ".join(str(c).split()).replace("|", "\\|") for c in cells) + " |"


def entry(name, value):
    if name in NOT_MADE_BY_USERS or isinstance(value, enum.EnumType):
        call = name
    else:
        parameters = inspect.signature(value).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        call = f"{name}{inspect.Signature(bare)}"
    return row(f"`{call}`", inspect.getdoc(value).split("\n\n")[0])


def module_table(module):
    lines = [f"\n## {module.__name__}\n", row("Name", "What it is"), "|---|---|"]
    for name in module.__all__:
        value = getattr(module, name)
        if not callable(value):
            continue
        lines.append(entry(name, value))
        for method in vars(value) if name in ("Tree", "Verdict", "Decoder") else ():
            if not method.startswith("_") and inspect.isroutine(getattr(value, method)):
                lines.append(entry(f"{name}.{method}", getattr(value, method)))
    return lines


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
    modules = [lk, *(getattr(lk.adapters, name) for name in lk.adapters.__all__), ld]
    lines = [line for module in modules for line in module_table(module)]
    return HEAD + "\n".join([*lines, *command_tables()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
