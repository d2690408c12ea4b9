"""`python -m lantern_kernels`: which back ends work here, whether they are right, and how fast."""

import argparse

from .selfcheck import installed, report


def main() -> int:
    installed.rerun_outside_checkout()
    parser = argparse.ArgumentParser(
        "python -m lantern_kernels", description=__doc__, allow_abbrev=False
    )
    report.add_arguments(parser)
    args = parser.parse_args()
    try:
        device = report.find_device(args.device)
        return report.print_report(device, report.operation_jobs(device), args.only)
    except ValueError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    raise SystemExit(main())
