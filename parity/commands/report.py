"""Draw report.html again from a report's JSON."""

from __future__ import annotations

import argparse
from pathlib import Path

from parity.errors import ParityError
from parity.report import page
from parity.report.document import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", type=Path, metavar="DIR", help="a report's folder, or its report.json")


def run(args: argparse.Namespace) -> int:
    report = Report.load(args.report)
    try:
        print(page.draw(report, args.report if args.report.is_dir() else args.report.parent))
    except OSError as error:
        raise ParityError(f"cannot write the page: {error}") from None
    return 0
