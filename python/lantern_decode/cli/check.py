"""Check every kernel and every draft on this machine, time them, and print a report."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--only", metavar="TEXT", help="only the cases whose name holds this")


def run(args: Namespace) -> int:
    from ..evaluation.selfcheck import check  # the other commands are spared this import

    return check(args.device, args.only)
