"""Merge the reports of all the shards of a run. The exit status is that of the whole run."""

from __future__ import annotations

import argparse
from pathlib import Path

from parity.errors import ParityError
from parity.report import page
from parity.report.merge import merge
from parity.report.terminal import summary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT", help="each shard's folder")
    parser.add_argument("-o", "--output", "--report", type=Path, default=Path("parity-report"), metavar="DIR")


def run(args: argparse.Namespace) -> int:
    try:
        report = merge(args.reports, args.output)
        report.save(args.output)
        page.draw(report, args.output)
    except OSError as error:
        raise ParityError(f"cannot write the report in {args.output}: {error}") from None
    print("\n".join(summary(report.results, report.environment.get("absent", {}), args.output)))
    if any(result.verdict.failed for result in report.results):
        return 1
    for name in report.idle():
        print(f"ERROR: nothing ran on {name}")
    return 5 if report.idle() or not report.results else 0
