"""`python -m lantern_kernels`: which back ends work here, whether they are right, and how fast."""

import argparse

from .selfcheck import check, installed


def main() -> int:
    installed.rerun_outside_checkout()
    parser = argparse.ArgumentParser(
        "python -m lantern_kernels", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--only", metavar="TEXT", help="only the cases whose name holds this")
    args = parser.parse_args()
    try:
        return check(args.device, args.only)
    except ValueError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    raise SystemExit(main())
