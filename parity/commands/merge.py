"""Merge the reports of all the shards of a run, or those of one model. The exit status is that of the whole.

A model's reports, of its training, evaluation, inference and loss curve, become one page to sign.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from parity.commands._outcome import conclude, reporting
from parity.errors import UsageError
from parity.report.merge import merge


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT", help="each report's folder")
    parser.add_argument("-o", "--output", "--report", type=Path, default=Path("parity-report"), metavar="DIR")


def run(args: argparse.Namespace) -> int:
    report = merge(args.reports)
    if "parts" in report.environment and args.output.resolve() in map(Path.resolve, args.reports):
        raise UsageError(f"the page would overwrite {args.output}, which is one of its parts; name another folder")
    with reporting(args.output) as folder:
        return conclude(report, folder)
