"""Parses the command line, and turns bad input into one line."""

import argparse
import gc
import importlib.metadata
import sys
from collections.abc import Sequence

import torch

from ..errors import Refusal
from ..io.hub import one_line
from . import check, demo, generate, printing, sweep, train_drafter

_COMMANDS = {
    "demo": demo,
    "generate": generate,
    "train-drafter": train_drafter,
    "sweep": sweep,
    "check": check,
}


class _Version(argparse.Action):
    """Reads the installed package's metadata only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"lantern-kernels {importlib.metadata.version('lantern-kernels')}")
        parser.exit()


def _complaint(error: Exception, args: argparse.Namespace) -> str | None:
    """What to tell the user, or None for a bug, whose traceback they should see."""
    # torch gives its CPU allocator's failure no class of its own.
    no_room = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    if no_room or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
        drawing = ", or --sample-batch-size" if getattr(args, "samples", None) else ""
        return f"out of memory; lower --batch-size{drawing}"
    return one_line(error) if isinstance(error, (OSError, Refusal)) else None


def parser() -> argparse.ArgumentParser:
    # No abbreviations: a new flag would break the scripts that used one.
    whole = argparse.ArgumentParser(
        "lantern", description="Speculative decoding for image models.", allow_abbrev=False
    )
    whole.add_argument("--version", action=_Version, nargs=0, help="show it and exit")
    commands = whole.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show it for any error")
    return whole


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours
        gc.freeze()  # or each full collection, and the exit, walks all that torch imported
    args = parser().parse_args(arguments)
    try:
        with printing.to_the_terminal() as args.progress:
            return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        resumes = "" if args.command in ("demo", "check") else "; the same command resumes"
        print(f"\nlantern {args.command}: stopped{resumes}", file=sys.stderr)
        return 130
    except Exception as error:
        complaint = _complaint(error, args)
        if complaint is None or args.traceback:
            raise
        print(f"lantern {args.command}: {complaint}", file=sys.stderr)
        return 1
