"""Parses the command line, and turns bad input into one line."""

import argparse
import sys
from collections.abc import Sequence

import torch

from . import demo, generate, sweep, train_drafter

_COMMANDS = {"demo": demo, "generate": generate, "train-drafter": train_drafter, "sweep": sweep}


def main(arguments: Sequence[str] | None = None) -> int:
    # No abbreviations: a new flag would break the scripts that used one.
    parser = argparse.ArgumentParser(
        "lantern", description="Speculative decoding for image models.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    args = parser.parse_args(arguments)
    try:
        _COMMANDS[args.command].run(args)
    except (ValueError, OSError, ImportError) as error:
        print(f"lantern {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        print(f"lantern {args.command}: out of memory; lower --batch-size", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\nlantern {args.command}: stopped; the same command resumes", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
