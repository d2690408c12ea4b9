"""Parses the command line, and turns bad input into one line."""

import argparse
import dis
import sys
import warnings
from collections.abc import Sequence

import torch
from tqdm import tqdm

from ..io.hub import one_line
from . import check, demo, generate, sweep, train_drafter

_COMMANDS = {
    "demo": demo,
    "generate": generate,
    "train-drafter": train_drafter,
    "sweep": sweep,
    "check": check,
}


def _is_our_refusal(error: Exception) -> bool:
    """Whether a `raise` of ours made it. A failed unpacking or a library's complaint is a bug."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, (ValueError, TypeError, ImportError)):
        return False
    package = last.tb_frame.f_globals.get("__package__") or ""
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    ours = package.partition(".")[0] in ("lantern_decode", "lantern_kernels")
    return ours and instruction == "RAISE_VARARGS"


def _complaint(error: Exception) -> str | None:
    """What to tell the user, or None for a bug, whose traceback they should see."""
    # torch gives its CPU allocator's failure no class of its own.
    no_room = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    if no_room or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return "out of memory; lower --batch-size"
    return one_line(error) if isinstance(error, OSError) or _is_our_refusal(error) else None


def _show_warning(message: object, *_: object, **__: object) -> None:
    tqdm.write(f"warning: {one_line(message)}", file=sys.stderr)


def parser() -> argparse.ArgumentParser:
    # No abbreviations: a new flag would break the scripts that used one.
    whole = argparse.ArgumentParser(
        "lantern", description="Speculative decoding for image models.", allow_abbrev=False
    )
    commands = whole.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show it for any error")
    return whole


def main(arguments: Sequence[str] | None = None) -> int:
    args = parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        resumes = "" if args.command in ("demo", "check") else "; the same command resumes"
        print(f"\nlantern {args.command}: stopped{resumes}", file=sys.stderr)
        return 130
    except Exception as error:
        complaint = _complaint(error)
        if complaint is None or args.traceback:
            raise
        print(f"lantern {args.command}: {complaint}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    raise SystemExit(main())
